//! Keeps one connection's buffers, the kernel's included, within the memory that it has reserved.
//!
//! The kernel enlarges a socket's buffers by itself. A send buffer holds only what the gateway writes, so its
//! growth can be reserved afterwards, or else undone. A receive buffer is filled by the server at once, and
//! shrinking it frees nothing. So its size is locked, except during a read while the budget has memory to
//! spare.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::socket::{setsockopt, sockopt};
use socket2::SockRef;
use tokio::net::TcpStream;

use super::memory::{Purpose, Reservation};

/// The memory that every connection reserves: the gateway's own buffers, and four kernel buffers at their
/// initial size.
pub const CONNECTION_BYTES: u64 = 768 << 10;
const FIRST_SIZE_BYTES: usize = 128 << 10;
/// The extra memory for two TLS sessions, and for the bytes that masking holds back.
const TLS_BYTES: u64 = 256 << 10;
/// The most that the pages in a pipe can hold.
const SPLICE_BYTES: u64 = 1 << 20;
/// A receive buffer may grow only while the budget has this much to spare. One read can add more than this.
/// The excess is still counted, and fits in the memory that [`Purpose::Speed`] leaves for new connections.
const GROWTH_MARGIN_BYTES: u64 = 4 << 20;
const CHECK_EVERY_BYTES: usize = 64 << 10;

/// `SO_BUF_LOCK`, which says which of a socket's buffers the kernel must not resize.
#[derive(Clone)]
struct BufferLocks;
nix::setsockopt_impl!(BufferLocks, libc::SOL_SOCKET, libc::SO_BUF_LOCK, usize, sockopt::SetUsize);
const SEND_LOCK: usize = 1;
const RECEIVE_LOCK: usize = 2;

pub struct Buffers<'a> {
    guest: SockRef<'a>,
    server: SockRef<'a>,
    state: Mutex<State>,
}

struct State {
    reservation: Reservation,
    /// The size of the buffer for receiving from the server.
    receive_size: usize,
    /// The sizes of the buffers for sending to the server and to the guest, in that order.
    send_sizes: [usize; 2],
    unchecked_bytes: usize,
    are_send_sizes_locked: bool,
    may_splice: bool,
}

impl<'a> Buffers<'a> {
    /// `reservation` must already hold [`CONNECTION_BYTES`].
    pub fn new(
        guest: &'a TcpStream,
        server: &'a TcpStream,
        mut reservation: Reservation,
    ) -> io::Result<Self> {
        // A host may be configured to start sockets with a larger buffer and never enlarge it. Keep that size
        // if it can be reserved.
        let mut receive_size = SockRef::from(server).recv_buffer_size()?;
        let is_kept = receive_size > FIRST_SIZE_BYTES
            && setsockopt(server, BufferLocks, &RECEIVE_LOCK).is_ok()
            && reservation.add((receive_size - FIRST_SIZE_BYTES) as u64, Purpose::Speed);
        if !is_kept {
            // The kernel doubles a size that it is given, and locks it.
            SockRef::from(server).set_recv_buffer_size(FIRST_SIZE_BYTES / 2)?;
            receive_size = FIRST_SIZE_BYTES;
        }
        let state = State {
            reservation,
            receive_size,
            send_sizes: [FIRST_SIZE_BYTES; 2],
            unchecked_bytes: 0,
            are_send_sizes_locked: false,
            may_splice: false,
        };
        Ok(Self { guest: guest.into(), server: server.into(), state: Mutex::new(state) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn reserve_for_tls(&self) -> bool {
        self.state().reservation.add(TLS_BYTES, Purpose::Needed)
    }

    pub fn reserve_for_splice(&self) -> bool {
        let mut state = self.state();
        state.may_splice = state.may_splice || state.reservation.add(SPLICE_BYTES, Purpose::Speed);
        state.may_splice
    }

    /// Runs one read from the server, which is when the kernel decides whether to enlarge the receive buffer.
    pub fn receive(&self, read: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
        let mut state = self.state();
        let send_lock = if state.are_send_sizes_locked { SEND_LOCK } else { 0 };
        if !state.reservation.could_add(GROWTH_MARGIN_BYTES, Purpose::Speed)
            || setsockopt(&*self.server, BufferLocks, &send_lock).is_err()
        {
            return read();
        }
        let outcome = read();
        setsockopt(&*self.server, BufferLocks, &(send_lock | RECEIVE_LOCK))?;
        let growth = self.server.recv_buffer_size()?.saturating_sub(state.receive_size);
        if growth > 0 {
            state.reservation.add_taken(growth as u64);
            state.receive_size += growth;
        }
        outcome
    }

    /// Counts forwarded bytes, and every [`CHECK_EVERY_BYTES`] reserves what the send buffers have grown by.
    pub fn note_passed(&self, bytes: usize) {
        let mut state = self.state();
        state.unchecked_bytes = state.unchecked_bytes.saturating_add(bytes);
        if state.are_send_sizes_locked || state.unchecked_bytes < CHECK_EVERY_BYTES {
            return;
        }
        state.unchecked_bytes = 0;
        let sockets = [&self.server, &self.guest];
        let reserved = state.send_sizes;
        let sizes = [0, 1].map(|index| reserved[index].max(sockets[index].send_buffer_size().unwrap_or(0)));
        let growth = sizes.iter().sum::<usize>() - reserved.iter().sum::<usize>();
        if growth == 0 || state.reservation.add(growth as u64, Purpose::Speed) {
            state.send_sizes = sizes;
            return;
        }
        for (socket, size) in sockets.into_iter().zip(reserved) {
            let _ = socket.set_send_buffer_size(size / 2);
        }
        state.are_send_sizes_locked = true;
    }
}
