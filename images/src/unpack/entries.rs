//! Reads a tar stream's entries, in bounded memory.
//!
//! The tar crate reads each header. Its own archive reader buffers a long name of any length, and breaks an
//! attribute that has a newline in it.

use std::io::{self, Read};

use tar::{EntryType, Header};

use crate::rejection::Cause;

const BLOCK: u64 = 512;
/// The limit on the total size of one entry's PAX and GNU extension headers.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;
const XATTR_KEY: &[u8] = b"SCHILY.xattr.";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    File,
    Folder,
    Symlink,
    HardLink,
    Fifo,
    Device,
}

#[derive(Debug)]
pub struct Entry {
    pub kind: Kind,
    pub path: Vec<u8>,
    /// Where a link leads.
    pub target: Vec<u8>,
    pub size: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// The values that PAX and GNU extension headers have set for the next entry.
#[derive(Default)]
struct Extensions {
    bytes: u64,
    path: Option<Vec<u8>>,
    target: Option<Vec<u8>>,
    size: Option<u64>,
    uid: Option<u64>,
    gid: Option<u64>,
    modified: Option<(i64, u32)>,
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// The entries of a tar stream. `Read` yields the content of the entry that `next` last returned.
pub struct Entries<R> {
    input: R,
    content_left: u64,
    padding: u64,
    has_end_marker: bool,
}

fn malformed(why: &str) -> io::Error {
    Cause::Malformed.because(why)
}

fn truncated() -> io::Error {
    Cause::Truncated.because("it is truncated: its tar stream ends early")
}

impl<R: Read> Entries<R> {
    pub fn new(input: R) -> Self {
        Self { input, content_left: 0, padding: 0, has_end_marker: false }
    }

    /// Fails if the stream had no end marker. Layers skip this check, because umoci omits the marker and a
    /// layer's digest already shows that it is complete.
    pub fn require_end_marker(&self) -> io::Result<()> {
        if self.has_end_marker { Ok(()) } else { Err(truncated()) }
    }

    pub fn next(&mut self) -> io::Result<Option<Entry>> {
        let mut extensions = Extensions::default();
        while let Some(header) = self.next_header()? {
            let size = number(&header.as_old().size, || header.entry_size())?;
            match header.entry_type() {
                EntryType::GNULongName => {
                    extensions.path = Some(until_nul(self.extension(size, &mut extensions.bytes)?))
                }
                EntryType::GNULongLink => {
                    extensions.target = Some(until_nul(self.extension(size, &mut extensions.bytes)?))
                }
                EntryType::XHeader => {
                    let records = self.extension(size, &mut extensions.bytes)?;
                    extensions.read_pax(&records)?;
                }
                EntryType::XGlobalHeader => self.expect_content(size),
                _ => {
                    let entry = extensions.apply_to(&header, size)?;
                    self.expect_content(entry.size);
                    return Ok(Some(entry));
                }
            }
        }
        if extensions.bytes > 0 { Err(truncated()) } else { Ok(None) }
    }

    fn expect_content(&mut self, size: u64) {
        self.content_left = size;
        self.padding = size.wrapping_neg() % BLOCK;
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        io::copy(&mut (&mut self.input).take(std::mem::take(&mut self.padding)), &mut io::sink())?;
        let mut block = Vec::with_capacity(BLOCK as usize);
        (&mut self.input).take(BLOCK).read_to_end(&mut block)?;
        if block.iter().all(|byte| *byte == 0) {
            self.has_end_marker = !block.is_empty();
            return Ok(None);
        }
        if block.len() < BLOCK as usize {
            return Err(Cause::Truncated.because("it is truncated, or no tar archive"));
        }
        let header = Header::from_byte_slice(&block).clone();
        // The checksum's own field counts as spaces.
        let sum: u32 =
            block[..148].iter().chain(&[b' '; 8]).chain(&block[156..]).copied().map(u32::from).sum();
        match header.cksum() {
            Ok(stated) if stated == sum => Ok(Some(header)),
            _ => Err(malformed("it is no tar archive, or a corrupt one")),
        }
    }

    fn extension(&mut self, size: u64, total: &mut u64) -> io::Result<Vec<u8>> {
        *total = total.saturating_add(size).saturating_add(BLOCK);
        if *total > MAX_EXTENSION_BYTES {
            return Err(Cause::TooLarge.because("a file's name and attributes take more than 1 MiB"));
        }
        self.expect_content(size);
        let mut bytes = Vec::new();
        self.read_to_end(&mut bytes).map(|_| bytes)
    }
}

impl<R: Read> Read for Entries<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.content_left.min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        let length = self.input.read(&mut buffer[..wanted])?;
        self.content_left -= length as u64;
        if length == 0 { Err(truncated()) } else { Ok(length) }
    }
}

fn until_nul(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.iter().position(|byte| *byte == 0).unwrap_or(bytes.len()));
    bytes
}

/// Parses a numeric header field, treating a blank one as zero.
fn number<T: Default>(field: &[u8], parse: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    match field.iter().all(|byte| matches!(byte, 0 | b' ')) {
        true => Ok(T::default()),
        false => parse().map_err(|_| malformed("a tar header has a field that is no number")),
    }
}

fn decimal<T: std::str::FromStr>(bytes: &[u8]) -> Option<T> {
    str::from_utf8(bytes).ok()?.parse().ok()
}

fn pax_time(bytes: &[u8]) -> Option<(i64, u32)> {
    let text = str::from_utf8(bytes).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some((seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?))
}

fn sparse() -> io::Error {
    malformed("it has a sparse file, which an image may not; pack it without --sparse")
}

impl Extensions {
    /// Each record is `LENGTH KEY=VALUE` and a newline.
    fn read_pax(&mut self, mut records: &[u8]) -> io::Result<()> {
        let broken = || malformed("a tar entry has a broken PAX record");
        while !records.is_empty() {
            let space = records.iter().position(|byte| *byte == b' ').ok_or_else(broken)?;
            let length = decimal(&records[..space]).ok_or_else(broken)?;
            let record = records.get(space + 1..length).and_then(|record| record.strip_suffix(b"\n"));
            let record = record.ok_or_else(broken)?;
            let equals = record.iter().position(|byte| *byte == b'=').ok_or_else(broken)?;
            let key = &record[..equals];
            let value = &record[equals + 1..];
            match key {
                _ if key.starts_with(XATTR_KEY) => {
                    self.xattrs.push((key[XATTR_KEY.len()..].into(), value.into()))
                }
                _ if key.starts_with(b"GNU.sparse.") => return Err(sparse()),
                _ if value.is_empty() => {}
                b"path" => self.path = Some(value.into()),
                b"linkpath" => self.target = Some(value.into()),
                b"size" => self.size = Some(decimal(value).ok_or_else(broken)?),
                b"uid" => self.uid = Some(decimal(value).ok_or_else(broken)?),
                b"gid" => self.gid = Some(decimal(value).ok_or_else(broken)?),
                b"mtime" => self.modified = Some(pax_time(value).ok_or_else(broken)?),
                _ => {}
            }
            records = &records[length..];
        }
        Ok(())
    }

    fn apply_to(self, header: &Header, size: u64) -> io::Result<Entry> {
        let fields = header.as_old();
        let path = self.path.unwrap_or_else(|| header.path_bytes().into());
        let kind = match header.entry_type() {
            EntryType::Regular if path.ends_with(b"/") && size == 0 => Kind::Folder,
            EntryType::Regular | EntryType::Continuous => Kind::File,
            EntryType::Directory => Kind::Folder,
            EntryType::Symlink => Kind::Symlink,
            EntryType::Link => Kind::HardLink,
            EntryType::Fifo => Kind::Fifo,
            EntryType::Char | EntryType::Block => Kind::Device,
            EntryType::GNUSparse => return Err(sparse()),
            _ => return Err(malformed("it has a tar entry of an unknown type")),
        };
        // `chown` takes `u32::MAX` to mean "unchanged", which would leave root as the owner.
        let id = |stated: Option<u64>, field: &[u8], parse: fn(&Header) -> io::Result<u64>| {
            let id = stated.map_or_else(|| number(field, || parse(header)), Ok)?;
            let id = u32::try_from(id).ok().filter(|id| *id != u32::MAX);
            id.ok_or_else(|| malformed("a file's owner is out of range"))
        };
        Ok(Entry {
            kind,
            path,
            target: self.target.or_else(|| header.link_name_bytes().map(Vec::from)).unwrap_or_default(),
            size: if kind == Kind::File { self.size.unwrap_or(size) } else { 0 },
            mode: number(&fields.mode, || header.mode())? & 0o7777,
            uid: id(self.uid, &fields.uid, Header::uid)?,
            gid: id(self.gid, &fields.gid, Header::gid)?,
            modified: match self.modified {
                Some(time) => time,
                None => (number(&fields.mtime, || header.mtime())?.cast_signed(), 0),
            },
            xattrs: self.xattrs,
        })
    }
}
