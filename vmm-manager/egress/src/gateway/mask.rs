//! Overwrites a secret that a server sends back, as error pages and debugging routes do.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::HeaderValue;
use hyper::{HeaderMap, Response};
use memchr::memmem;

/// A shorter value would turn up by chance, and masking it would damage downloads.
const MIN_BYTES: usize = 8;

/// It keeps every length, so framing stays true.
#[derive(Default)]
pub struct Mask {
    hidden: Vec<Vec<u8>>,
    /// The end of what has come, which may be the start of something hidden.
    held: Vec<u8>,
}

impl Mask {
    pub fn hide(&mut self, value: &[u8]) {
        if value.len() >= MIN_BYTES {
            self.hidden.push(value.to_vec());
            // So that a value which contains another is not broken up before it is found.
            self.hidden.sort_by_key(|value| std::cmp::Reverse(value.len()));
        }
    }

    pub fn over<B>(self, mut response: Response<B>) -> Response<Masked<B>> {
        if !self.hidden.is_empty() {
            self.cover_headers(response.headers_mut());
            response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        }
        response.map(|body| Masked { body, mask: self, last: None })
    }

    fn cover(&self, bytes: &mut [u8]) {
        for value in &self.hidden {
            for start in memmem::find_iter(bytes, value).collect::<Vec<_>>() {
                bytes[start..][..value.len()].fill(b'*');
            }
        }
    }

    fn cover_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            self.cover(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
        }
    }

    /// Holds back no more than it must, so a stream of events is not delayed.
    fn pass(&mut self, chunk: Bytes) -> Bytes {
        let Some(longest) = self.hidden.first().map(Vec::len) else { return chunk };
        let mut bytes = [&self.held, &chunk[..]].concat();
        let could_go_on = |start: &usize| {
            self.hidden
                .iter()
                .any(|value| value.len() > bytes.len() - start && value.starts_with(&bytes[*start..]))
        };
        let undecided =
            (bytes.len().saturating_sub(longest)..bytes.len()).find(could_go_on).unwrap_or(bytes.len());
        self.cover(&mut bytes);
        self.held = bytes.split_off(undecided);
        bytes.into()
    }
}

pub struct Masked<B> {
    body: B,
    mask: Mask,
    /// The body's trailers or its end, which wait for the held bytes.
    last: Option<Option<Frame<Bytes>>>,
}

impl<B: Body<Data = Bytes> + Unpin> Body for Masked<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        loop {
            if let Some(last) = &mut self.last {
                return Poll::Ready(last.take().map(Ok));
            }
            let bytes =
                match ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?.map(Frame::into_data)
                {
                    Some(Ok(chunk)) => self.mask.pass(chunk),
                    end => {
                        let mut trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                        trailers.iter_mut().for_each(|trailers| self.mask.cover_headers(trailers));
                        self.last = Some(trailers.map(Frame::trailers));
                        std::mem::take(&mut self.mask.held).into()
                    }
                };
            if !bytes.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(bytes))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.mask.held.is_empty() && self.last.as_ref().map_or(self.body.is_end_stream(), Option::is_none)
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.body.size_hint().exact().map(|rest| rest + self.mask.held.len() as u64);
        exact.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::FutureExt;
    use http_body_util::{BodyExt, StreamBody};
    use proptest::prelude::*;

    use super::*;

    const VALUE: &str = "abababac";

    fn mask() -> Mask {
        let mut mask = Mask::default();
        mask.hide(VALUE.as_bytes());
        mask
    }

    #[test]
    fn only_what_could_become_the_value_is_held_back() {
        assert_eq!(mask().pass("data: 1\n\n".into()), "data: 1\n\n");
        assert_eq!(mask().pass("data: aba".into()), "data: ");
    }

    proptest! {
        #[test]
        fn however_a_body_is_cut_the_value_is_masked_and_the_rest_kept(text in "(abababac|ab|a|c|x){0,12}", size in 1..20usize) {
            let frames = text.as_bytes().chunks(size).map(|chunk| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(chunk))));
            let response = Response::builder().header("echo", &text).body(StreamBody::new(futures_util::stream::iter(frames)));
            let (head, body) = mask().over(response.unwrap()).into_parts();
            let expected = text.replace(VALUE, "********");
            prop_assert_eq!(&head.headers["echo"], &expected);
            prop_assert_eq!(body.collect().now_or_never().unwrap().unwrap().to_bytes(), expected);
        }
    }
}
