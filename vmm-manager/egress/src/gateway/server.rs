//! The server's end of a connection. A read can enlarge the kernel's receive buffer, so each read goes
//! through [`Buffers`].

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, Join, ReadBuf};
use tokio::net::TcpStream;

use super::buffers::Buffers;
use super::socket::{Shared, poll_transfer};

pub type Server<'a> = Join<Reader<'a>, Shared<'a>>;

pub struct Reader<'a> {
    stream: &'a TcpStream,
    buffers: &'a Buffers<'a>,
}

pub fn open<'a>(stream: &'a TcpStream, buffers: &'a Buffers<'a>) -> Server<'a> {
    tokio::io::join(Reader { stream, buffers }, Shared(stream))
}

impl AsyncRead for Reader<'_> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = || self.buffers.receive(|| self.stream.try_read_buf(buffer));
        poll_transfer(|| self.stream.poll_read_ready(context), read).map_ok(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use socket2::SockRef;
    use tokio::io::AsyncReadExt;

    use super::*;
    use crate::gateway::buffers::CONNECTION_BYTES;
    use crate::gateway::memory::Budget;
    use crate::gateway::memory::OVERHEAD_BYTES;

    async fn connect_to_flood() -> TcpStream {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        std::thread::spawn(move || io::copy(&mut io::repeat(0), &mut listener.accept().unwrap().0));
        stream
    }

    /// After the first byte, another tenant takes `held_by_other` of a budget of 256 MiB. Returns by how much
    /// the receive buffer grew from then on, and how much more the connection has reserved.
    async fn download_beside(held_by_other: u64) -> (u64, u64) {
        let stream = connect_to_flood().await;
        let budget = Arc::new(Budget::within(OVERHEAD_BYTES + (256 << 20)));
        let reservation = budget.share_for("tenant").reserve(CONNECTION_BYTES).unwrap();
        let buffers = Buffers::new(&stream, &stream, reservation).unwrap();
        let mut server = open(&stream, &buffers);
        server.read_u8().await.unwrap();

        let mut other = budget.share_for("other").reserve(0).unwrap();
        other.add_taken(held_by_other);
        let size = || SockRef::from(&stream).recv_buffer_size().unwrap() as u64;
        let size_before = size();
        let held_before = budget.held_bytes();
        let mut piece = vec![0; 1 << 20];
        for _ in 0..64 {
            server.read_exact(&mut piece).await.unwrap();
        }
        (size() - size_before, budget.held_bytes() - held_before)
    }

    #[tokio::test]
    async fn a_receive_buffer_grows_only_while_there_is_memory_to_spare_and_all_of_it_is_reserved() {
        assert_eq!(download_beside(250 << 20).await, (0, 0));
        let (growth, reserved) = download_beside(0).await;
        assert!(growth > 0);
        assert_eq!(reserved, growth);
    }

    #[tokio::test]
    async fn a_receive_buffer_that_starts_large_stays_so_only_if_that_can_be_reserved() {
        for (capacity, kept_kib) in [(256 << 20, 200), (2 << 20, 128)] {
            let stream = connect_to_flood().await;
            SockRef::from(&stream).set_recv_buffer_size(100 << 10).unwrap();
            let budget = Arc::new(Budget::within(OVERHEAD_BYTES + capacity));
            let reservation = budget.share_for("tenant").reserve(CONNECTION_BYTES).unwrap();
            let _buffers = Buffers::new(&stream, &stream, reservation).unwrap();
            assert_eq!(SockRef::from(&stream).recv_buffer_size().unwrap() as u64, kept_kib << 10);
            assert_eq!(budget.held_bytes(), CONNECTION_BYTES + ((kept_kib - 128) << 10));
        }
    }
}
