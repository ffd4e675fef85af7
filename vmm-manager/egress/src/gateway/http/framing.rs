//! Finds where an HTTP/1 message ends. Chunks are re-encoded, so the receiver cannot disagree with the
//! gateway about that.

use std::borrow::Cow;
use std::io;

use httparse::Header;
use tokio::io::AsyncBufReadExt;

use super::mask::Mask;
use crate::gateway::relay::{ALL, Reader, Writer, next, pump, send};
use crate::gateway::splice::Splice;

pub const MAX_HEADERS: usize = 256;
const MAX_HEAD_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

pub fn invalid() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

pub fn aborted() -> io::Error {
    io::ErrorKind::ConnectionAborted.into()
}

pub fn values<'a>(headers: &[Header<'a>], name: &str) -> Vec<&'a [u8]> {
    headers
        .iter()
        .filter(|header| header.name.eq_ignore_ascii_case(name))
        .map(|header| header.value)
        .collect()
}

fn number(digits: &[u8], radix: u32) -> io::Result<u64> {
    let digits = str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'));
    digits.and_then(|digits| u64::from_str_radix(digits, radix).ok()).ok_or_else(invalid)
}

impl Framing {
    /// Returns `otherwise` if no header sets the framing. Ambiguous framing is an error.
    pub fn of(headers: &[Header], otherwise: Self) -> io::Result<Self> {
        match (values(headers, "transfer-encoding").as_slice(), values(headers, "content-length").as_slice())
        {
            ([], []) => Ok(otherwise),
            ([], [length, others @ ..]) if others.iter().all(|other| other == length) => {
                number(length, 10).map(Self::Length)
            }
            ([coding], []) if coding.eq_ignore_ascii_case(b"chunked") => Ok(Self::Chunked),
            _ => Err(invalid()),
        }
    }
}

/// Appends one line to `text`. Returns false if the stream ends before the newline.
async fn read_line(reader: &mut impl Reader, text: &mut Vec<u8>) -> io::Result<bool> {
    while let bytes @ [_, ..] = next(reader).await? {
        let end = memchr::memchr(b'\n', bytes);
        let length = end.map_or(bytes.len(), |end| end + 1);
        if text.len() + length > MAX_HEAD_BYTES {
            return Err(invalid());
        }
        text.extend(&bytes[..length]);
        reader.consume(length);
        if end.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Reads lines into `head` up to a blank line, skipping leading blank lines. Returns false if the stream ends
/// first.
pub async fn read_head(reader: &mut impl Reader, head: &mut Vec<u8>) -> io::Result<bool> {
    while read_line(reader, head).await? {
        if (head.ends_with(b"\n\n") || head.ends_with(b"\n\r\n")) && !head.trim_ascii().is_empty() {
            return Ok(true);
        }
        if head.trim_ascii().is_empty() {
            head.clear();
        }
    }
    Ok(false)
}

pub fn write_header(head: &mut Vec<u8>, name: &str, value: &[u8]) {
    head.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
}

/// Forwards a body piece by piece, as it arrives.
pub async fn pass_body(
    reader: &mut impl Reader,
    writer: &mut impl Writer,
    framing: Framing,
    mask: &mut Mask,
    splice: Option<Splice<'_>>,
) -> io::Result<()> {
    let length = match framing {
        Framing::Length(length) => Some(length),
        Framing::UntilClose => None,
        Framing::Chunked => return pass_in_chunks(reader, writer, framing, mask).await,
    };
    if mask.is_empty() {
        let passed = pump(reader, writer, length.unwrap_or(ALL), splice).await?;
        return if length.is_none_or(|length| length == passed) { Ok(()) } else { Err(aborted()) };
    }
    pass_bytes(reader, writer, length, mask, false).await?;
    send(writer, &mask.finish()).await
}

/// Transforms a body while it is forwarded.
pub trait Filter {
    /// Returns how many bytes of `piece` were consumed, and the output for them.
    fn take<'a>(&mut self, piece: &'a [u8]) -> io::Result<(usize, Cow<'a, [u8]>)>;

    /// Returns the output that was held back, and masks `trailers`.
    fn end(&mut self, trailers: &mut [u8]) -> io::Result<Vec<u8>>;
}

impl Filter for Mask {
    fn take<'a>(&mut self, piece: &'a [u8]) -> io::Result<(usize, Cow<'a, [u8]>)> {
        Ok((piece.len(), self.pass(piece)))
    }

    fn end(&mut self, trailers: &mut [u8]) -> io::Result<Vec<u8>> {
        self.mask_in_place(trailers);
        Ok(self.finish())
    }
}

async fn pass_bytes(
    reader: &mut impl Reader,
    writer: &mut impl Writer,
    mut left: Option<u64>,
    filter: &mut impl Filter,
    in_chunks: bool,
) -> io::Result<()> {
    while left != Some(0) {
        let bytes = next(reader).await?;
        let length = left.map_or(bytes.len(), |left| left.min(bytes.len() as u64) as usize);
        if length == 0 {
            return left.map_or(Ok(()), |_| Err(aborted()));
        }
        let (length, piece) = filter.take(&bytes[..length])?;
        send(writer, &if in_chunks { chunk(&piece).into() } else { piece }).await?;
        reader.consume(length);
        left = left.map(|left| left - length as u64);
    }
    Ok(())
}

/// Encodes `piece` as a chunk. An empty piece gives no bytes, because an empty chunk would end the body.
fn chunk(piece: &[u8]) -> Vec<u8> {
    if piece.is_empty() {
        Vec::new()
    } else {
        [format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat()
    }
}

/// Passes a body of any framing on as a chunked one.
pub async fn pass_in_chunks(
    reader: &mut impl Reader,
    writer: &mut impl Writer,
    framing: Framing,
    filter: &mut impl Filter,
) -> io::Result<()> {
    let mut trailers = match framing {
        Framing::Chunked => pass_chunks(reader, writer, filter).await?,
        Framing::Length(length) => {
            pass_bytes(reader, writer, Some(length), filter, true).await.map(|()| Vec::new())?
        }
        Framing::UntilClose => pass_bytes(reader, writer, None, filter, true).await.map(|()| Vec::new())?,
    };
    let last = filter.end(&mut trailers)?;
    send(writer, &[&chunk(&last)[..], b"0\r\n", &trailers, b"\r\n"].concat()).await
}

/// Forwards the chunks and returns the trailers. The caller writes the final, empty chunk.
async fn pass_chunks(
    reader: &mut impl Reader,
    writer: &mut impl Writer,
    filter: &mut impl Filter,
) -> io::Result<Vec<u8>> {
    loop {
        let line = whole_line(reader, Vec::new()).await?;
        let size = number(line.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii(), 16)?;
        if size == 0 {
            break;
        }
        pass_bytes(reader, writer, Some(size), filter, true).await?;
        if !whole_line(reader, Vec::new()).await?.trim_ascii().is_empty() {
            return Err(invalid());
        }
    }
    let mut trailers = b"\n".to_vec();
    while !trailers.ends_with(b"\n\n") && !trailers.ends_with(b"\n\r\n") {
        trailers = whole_line(reader, trailers).await?;
    }
    let mut parsed = vec![httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut end = Vec::new();
    let Ok(httparse::Status::Complete((_, parsed))) = httparse::parse_headers(&trailers[1..], &mut parsed)
    else {
        return Err(invalid());
    };
    // Drop a `Host` trailer, because some servers treat trailers as headers.
    for trailer in parsed.iter().filter(|trailer| !trailer.name.eq_ignore_ascii_case("host")) {
        write_header(&mut end, trailer.name, trailer.value);
    }
    Ok(end)
}

async fn whole_line(reader: &mut impl Reader, mut text: Vec<u8>) -> io::Result<Vec<u8>> {
    if read_line(reader, &mut text).await? { Ok(text) } else { Err(aborted()) }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;
    use tokio::io::BufReader;

    use super::*;

    const VALUE: &str = "abababac";

    /// Returns the forwarded body, and how many bytes are left for the next message.
    fn pass(mut bytes: &[u8], framing: Framing, read_size: usize) -> io::Result<(String, usize)> {
        let mut reader = BufReader::with_capacity(read_size, &mut bytes);
        let mut passed = Vec::new();
        pass_body(
            &mut reader,
            &mut passed,
            framing,
            &mut Mask::new([crate::gateway::http::mask::MaskedValue {
                value: VALUE.into(),
                is_personal: false,
            }]),
            None,
        )
        .now_or_never()
        .unwrap()?;
        Ok((String::from_utf8_lossy(&passed).into(), reader.buffer().len() + reader.get_ref().len()))
    }

    #[test]
    fn a_length_that_could_be_read_in_two_ways_is_refused() {
        let framing = |lines: &str| {
            let headers: Vec<_> = lines.split('|').flat_map(|line| line.split_once(": ")).collect();
            let headers: Vec<_> =
                headers.iter().map(|(name, value)| Header { name, value: value.as_bytes() }).collect();
            Framing::of(&headers, Framing::UntilClose).ok()
        };
        assert_eq!(framing("content-LENGTH: 7|Content-Length: 7"), Some(Framing::Length(7)));
        assert_eq!(framing("Transfer-Encoding: Chunked"), Some(Framing::Chunked));
        for lines in [
            "Content-Length: 7|Content-Length: 8",
            "Content-Length: +7",
            "Content-Length: 7, 7",
            "Content-Length: 99999999999999999999",
            "Content-Length: 7|Transfer-Encoding: chunked",
            "Transfer-Encoding: chunked|Transfer-Encoding: identity",
            "Transfer-Encoding: xchunked",
        ] {
            assert_eq!(framing(lines), None, "{lines}");
        }
    }

    #[test]
    fn chunks_are_framed_anew_and_every_prefix_is_an_error() {
        let body = format!("03;name=\"x\"\nxyz\r\n0\r\nSum:  {VALUE}\nHost: bad.test\r\n\r\n");
        let passed = pass(format!("{body}next").as_bytes(), Framing::Chunked, 99).unwrap();
        assert_eq!(passed, ("3\r\nxyz\r\n0\r\nSum: ********\r\n\r\n".into(), 4));
        assert!(
            (0..body.len()).all(|length| pass(&body.as_bytes()[..length], Framing::Chunked, 99).is_err())
        );
        for body in
            ["+1\r\nx\r\n0\r\n\r\n", "1\r\nxy\r\n0\r\n\r\n", "\r\n\r\n", "0\r\nGET / HTTP/1.1\r\n\r\n"]
        {
            assert!(pass(body.as_bytes(), Framing::Chunked, 99).is_err(), "{body}");
        }
    }

    proptest! {
        #[test]
        fn however_a_body_is_cut_the_value_is_masked_and_the_rest_kept(
            text in "(abababac|ab|a|c|x){0,12}",
            (chunk_size, read_size) in (1..20usize, 1..20usize),
        ) {
            let expected = text.replace(VALUE, "********");
            for framing in [Framing::Length(text.len() as u64), Framing::UntilClose] {
                prop_assert_eq!(&pass(text.as_bytes(), framing, read_size).unwrap().0, &expected);
            }
            let body: Vec<u8> = text.as_bytes().chunks(chunk_size).flat_map(chunk).chain(*b"0\r\n\r\n").collect();
            let (passed, _) = pass(&body, Framing::Chunked, read_size).unwrap();
            prop_assert_eq!(passed.split("\r\n").skip(1).step_by(2).collect::<String>(), expected);
        }

        #[test]
        fn what_is_passed_on_of_any_chunks_reads_the_same_again(bytes in "([0-2a]|;|: |\r\n|\n|\r| ){0,16}") {
            if let Ok((passed, _)) = pass(bytes.as_bytes(), Framing::Chunked, 99) {
                prop_assert_eq!(pass(passed.as_bytes(), Framing::Chunked, 99).unwrap().1, 0);
            }
        }
    }
}
