//! Decides when a task may start: in order of arrival, as soon as the host has room for its size.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

use crate::record::Size;
use crate::util::lock;

#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub cpus: u32,
    pub memory_mib: u32,
}

impl Room {
    pub fn holds(&self, size: Size) -> bool {
        size.cpus <= self.cpus && size.memory_mib <= self.memory_mib
    }
}

pub struct Queue(Mutex<Inner>);

struct Inner {
    free: Room,
    last_number: u64,
    waiting: BTreeMap<u64, (Size, oneshot::Sender<()>)>,
}

impl Queue {
    pub fn new(room: Room) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Inner { free: room, last_number: 0, waiting: BTreeMap::new() })))
    }

    pub fn waiting(&self) -> usize {
        lock(&self.0).waiting.len()
    }

    /// `size` must fit an empty host, or it would hold the line for ever.
    pub fn enter(self: &Arc<Self>, size: Size) -> Ticket {
        let (call, called) = oneshot::channel();
        let mut inner = lock(&self.0);
        inner.last_number += 1;
        let number = inner.last_number;
        inner.waiting.insert(number, (size, call));
        inner.call_next();
        Ticket { queue: Arc::clone(self), number, size, called }
    }
}

impl Inner {
    /// Nobody overtakes, so a stream of small tasks cannot starve a large one.
    fn call_next(&mut self) {
        while let Some(first) = self.waiting.first_entry().filter(|first| self.free.holds(first.get().0)) {
            let (size, call) = first.remove();
            self.free.cpus -= size.cpus;
            self.free.memory_mib -= size.memory_mib;
            let _ = call.send(());
        }
    }
}

/// A place in line, and then the room itself. Dropping it gives up either.
pub struct Ticket {
    queue: Arc<Queue>,
    number: u64,
    size: Size,
    called: oneshot::Receiver<()>,
}

impl Ticket {
    pub async fn until_called(&mut self) {
        let _ = (&mut self.called).await;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut inner = lock(&self.queue.0);
        if inner.waiting.remove(&self.number).is_none() {
            inner.free.cpus += self.size.cpus;
            inner.free.memory_mib += self.size.memory_mib;
        }
        inner.call_next();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_start_in_order_as_room_comes_free() {
        let queue = Queue::new(Room { cpus: 8, memory_mib: 1000 });
        let [first, large, small, last] =
            [600, 900, 100, 100].map(|memory_mib| queue.enter(Size { cpus: 1, memory_mib, disk_mib: 1 }));
        let is_called = |ticket: &Ticket| !ticket.called.is_empty();
        assert_eq!([&first, &large, &small].map(is_called), [true, false, false]);
        drop(first);
        assert_eq!([&large, &small, &last].map(is_called), [true, true, false]);
        drop(last);
        assert_eq!((queue.waiting(), lock(&queue.0).free.memory_mib), (0, 0));
    }
}
