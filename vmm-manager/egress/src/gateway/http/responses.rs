//! Parses the server's responses, to detect a switch of protocols and to mask any secret that it echoes.

use std::io;

use embercell_types::egress::ledger::Failure;
use httparse::{ParserConfig, Response};
use tokio::sync::mpsc;

use super::exchange::{Exchange, Expected};
use super::framing::{self, Framing, MAX_HEADERS, invalid};
use super::gzip::Gunzip;
use super::mask::{Mask, MaskedValue};
use super::websocket;
use crate::gateway::relay::{self, ALL, Reader, Writer};

const SWITCHING_PROTOCOLS: u16 = 101;
const PARTIAL_CONTENT: u16 = 206;
const UNREADABLE: &str = "HTTP/1.1 502 Bad Gateway\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\n\
    Embercell refused the reply: it is compressed in a way that could hide a secret, though none was asked for.\n";

pub async fn pass(
    Exchange { destination, sandbox, is_terminated, splice }: Exchange<'_>,
    server: &mut impl Reader,
    guest: &mut impl Writer,
    mut requests: mpsc::Receiver<Expected>,
) -> io::Result<()> {
    let mut request = None;
    let mut values = Vec::new();
    loop {
        // Collect the secrets both before and after the wait, so that a value which is replaced meanwhile is
        // still masked.
        let mut note_values = || {
            let policy = sandbox.policy();
            for secret in
                policy.secrets.iter().filter(|secret| is_terminated && secret.is_bound_to(destination))
            {
                let masked = MaskedValue { value: secret.value.clone(), is_personal: secret.is_personal };
                if !values.contains(&masked) {
                    values.push(masked);
                }
            }
        };
        note_values();
        let mut head = Vec::new();
        let read = framing::read_head(server, &mut head).await;
        note_values();
        // A response such as 408 may arrive without a request.
        let mut expected = request.take().or_else(|| requests.try_recv().ok()).unwrap_or_default();
        let Parsed { status, framing, coding } = match read
            .and_then(|is_whole| if is_whole { parse(&head, &expected).map(Some) } else { Ok(None) })
        {
            Ok(Some(parsed)) => parsed,
            Ok(None) if head.is_empty() => return Ok(()),
            Err(error) if is_terminated || error.kind() != io::ErrorKind::InvalidData => return Err(error),
            Ok(None) if is_terminated => return Err(invalid()),
            // There is nothing to mask, so an unparsable response is forwarded as it is.
            _ => {
                drop((requests, expected));
                relay::send(guest, &head).await?;
                return relay::pump(server, guest, ALL, splice).await.map(drop);
            }
        };
        let mut mask = Mask::new(values.iter().chain(&expected.masked).cloned());
        let has_body = framing != Framing::Length(0);
        match coding {
            _ if !has_body || mask.is_empty() => {}
            Coding::Identity => {}
            Coding::Gzip { decoded_head: mut head } if expected.knows_chunks => {
                mask.mask_in_place(&mut head);
                relay::send(guest, &head).await?;
                drop(expected);
                framing::pass_in_chunks(server, guest, framing, &mut Gunzip::new(&mut mask)).await?;
                continue;
            }
            _ => {
                sandbox.note(destination, |row| row.fail(Failure::ReplyUnreadable));
                relay::send(guest, UNREADABLE.as_bytes()).await?;
                return Ok(());
            }
        }
        mask.mask_in_place(&mut head);
        relay::send(guest, &head).await?;
        match status {
            SWITCHING_PROTOCOLS => {
                let _ = expected.upgrade.take().ok_or_else(invalid)?.send(());
                return match mask.is_empty() {
                    true => relay::pump(server, guest, ALL, splice).await.map(drop),
                    false => websocket::pass(server, guest, &mut mask).await,
                };
            }
            100..200 => request = Some(expected),
            _ => {
                drop(expected);
                framing::pass_body(server, guest, framing, &mut mask, splice).await?;
            }
        }
    }
}

struct Parsed {
    status: u16,
    framing: Framing,
    coding: Coding,
}

enum Coding {
    Identity,
    /// `decoded_head` is the response head, rewritten for a decompressed and chunked body.
    Gzip {
        decoded_head: Vec<u8>,
    },
    Other,
}

impl Coding {
    fn of(status: u16, Response { reason, headers, .. }: &Response) -> Self {
        let named =
            framing::values(headers, "content-encoding").join(&b',').trim_ascii().to_ascii_lowercase();
        match named.as_slice() {
            b"" | b"identity" | b"none" | b"utf-8" => Self::Identity,
            // A part of a compressed file cannot be decompressed.
            b"gzip" | b"x-gzip" if status != PARTIAL_CONTENT => {
                let mut head = format!("HTTP/1.1 {status} {}\r\n", reason.unwrap_or_default()).into_bytes();
                let is_outdated = |name: &str| {
                    ["content-encoding", "content-length", "transfer-encoding"]
                        .iter()
                        .any(|one| name.eq_ignore_ascii_case(one))
                };
                for header in headers.iter().filter(|header| !is_outdated(header.name)) {
                    framing::write_header(&mut head, header.name, header.value);
                }
                head.extend(b"Transfer-Encoding: chunked\r\n\r\n");
                Self::Gzip { decoded_head: head }
            }
            _ => Self::Other,
        }
    }
}

fn parse(head: &[u8], expected: &Expected) -> io::Result<Parsed> {
    let mut headers = vec![httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut lenient = ParserConfig::default();
    lenient
        .ignore_invalid_headers_in_responses(true)
        .allow_multiple_spaces_in_response_status_delimiters(true);
    lenient
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true);
    let mut response = Response::new(&mut headers);
    let (Ok(httparse::Status::Complete(_)), Some(status)) =
        (lenient.parse_response(&mut response, head), response.code)
    else {
        return Err(invalid());
    };
    let framing = match status {
        100..200 | 204 | 304 => Framing::Length(0),
        _ if expected.is_head => Framing::Length(0),
        _ => Framing::of(response.headers, Framing::UntilClose)?,
    };
    Ok(Parsed { status, framing, coding: Coding::of(status, &response) })
}
