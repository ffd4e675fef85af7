//! Follows the server's responses, to see it switch protocols and to mask what it echoes.

use std::io;

use httparse::{ParserConfig, Response};
use tokio::sync::mpsc;

use super::framing::{self, Framing, MAX_HEADERS, invalid};
use super::{Exchange, Expected, Mask};
use crate::gateway::relay::{self, ALL, Reader, Writer};

const SWITCHING_PROTOCOLS: u16 = 101;

pub async fn pass(
    Exchange { destination, sandbox, is_terminated, splice }: Exchange<'_>,
    server: &mut impl Reader,
    guest: &mut impl Writer,
    mut requests: mpsc::Receiver<Expected>,
) -> io::Result<()> {
    let (mut request, mut values) = (None, Vec::new());
    loop {
        // Before the wait too, so that a value which is replaced meanwhile stays hidden.
        let mut note_values = || {
            let permit = sandbox.permit();
            for secret in
                permit.secrets.iter().filter(|secret| is_terminated && secret.is_bound_to(destination))
            {
                if !values.contains(&secret.value) {
                    values.push(secret.value.clone());
                }
            }
        };
        note_values();
        let mut head = Vec::new();
        let read = framing::read_head(server, &mut head).await;
        note_values();
        // A response may come unasked, as a 408 does.
        let mut expected = request.take().or_else(|| requests.try_recv().ok()).unwrap_or_default();
        let (status, framing) = match read
            .and_then(|is_whole| if is_whole { parse(&head, &expected).map(Some) } else { Ok(None) })
        {
            Ok(Some(parsed)) => parsed,
            Ok(None) if head.is_empty() => return Ok(()),
            Err(error) if is_terminated || error.kind() != io::ErrorKind::InvalidData => return Err(error),
            Ok(None) if is_terminated => return Err(invalid()),
            // With nothing to mask, what a server says is for the client to make sense of.
            _ => {
                drop((requests, expected));
                relay::send(guest, &head).await?;
                return relay::pump(server, guest, ALL, splice).await.map(drop);
            }
        };
        let mut mask = Mask::new(values.iter().chain(&expected.hidden).cloned());
        mask.cover(&mut head);
        relay::send(guest, &head).await?;
        match status {
            SWITCHING_PROTOCOLS => {
                let _ = expected.upgrade.take().ok_or_else(invalid)?.send(());
                return relay::pump(server, guest, ALL, splice).await.map(drop);
            }
            100..200 => request = Some(expected),
            _ => {
                drop(expected);
                framing::pass_body(server, guest, framing, &mut mask, splice).await?;
            }
        }
    }
}

fn parse(head: &[u8], expected: &Expected) -> io::Result<(u16, Framing)> {
    let (mut headers, mut lenient) = (vec![httparse::EMPTY_HEADER; MAX_HEADERS], ParserConfig::default());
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
    match status {
        100..200 | 204 | 304 => Ok((status, Framing::Length(0))),
        _ if expected.is_head => Ok((status, Framing::Length(0))),
        _ => Ok((status, Framing::of(response.headers, Framing::UntilClose)?)),
    }
}
