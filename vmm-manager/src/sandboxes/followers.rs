//! Those who read a stream as it comes. A command that is far ahead of one waits, as it would on a pipe.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::watch;
use uuid::Uuid;

/// One that has read nothing for this long is no longer waited for.
const PATIENCE: Duration = Duration::from_secs(60);

/// How far each has read.
#[derive(Default)]
pub struct Followers(watch::Sender<BTreeMap<Uuid, u64>>);

pub struct Follower {
    all: watch::Sender<BTreeMap<Uuid, u64>>,
    id: Uuid,
}

impl Followers {
    pub fn join(&self, offset: u64) -> Follower {
        let id = Uuid::now_v7();
        self.0.send_modify(|offsets| _ = offsets.insert(id, offset));
        Follower { all: self.0.clone(), id }
    }

    pub async fn until_all_reach(&self, offset: u64) {
        let mut offsets = self.0.subscribe();
        let slowest =
            |offsets: &BTreeMap<Uuid, u64>| offsets.values().min().copied().filter(|at| *at < offset);
        loop {
            let Some(last) = slowest(&offsets.borrow()) else { return };
            let moved = async { offsets.wait_for(|now| slowest(now) != Some(last)).await.map(drop) };
            if tokio::time::timeout(PATIENCE, moved).await.is_err() {
                self.0.send_modify(|offsets| offsets.retain(|_, at| *at != last));
            }
        }
    }
}

impl Follower {
    pub fn reach(&self, offset: u64) {
        self.all.send_if_modified(|offsets| offsets.get_mut(&self.id).map(|at| *at = offset).is_some());
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.all.send_modify(|offsets| _ = offsets.remove(&self.id));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_writer_waits_for_the_slowest_but_not_for_one_that_has_stalled_or_left() {
        let followers = Followers::default();
        let (slow, leaving, _stalled) = (followers.join(0), followers.join(0), followers.join(50));
        slow.reach(10);
        assert!(followers.until_all_reach(10).now_or_never().is_none());
        drop(leaving);
        assert!(followers.until_all_reach(10).now_or_never().is_some());
        slow.reach(100);
        let began = Instant::now();
        followers.until_all_reach(90).await;
        followers.until_all_reach(100).await;
        assert_eq!(began.elapsed(), PATIENCE);
    }
}
