//! The slots of one shape, and what should become of them next.

use std::time::Duration;

use embercell_policy::Shape;
use embercell_policy::config::{self, mib_to_bytes};
use tokio::time::Instant;

use super::TierHealth;
use super::demand::Demand;
use super::slot::{Slot, Stage};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// Sandboxes that keep dying within this long of being replaced are failing to be made.
const SHORT_LIFE: Duration = Duration::from_secs(30);
/// What a slot that is under way counts as, until one of its kind has been measured.
const GUESSED_BYTES: u64 = mib_to_bytes(48);

/// From the most pressing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Minimum,
    Spare,
    Growth,
}

pub struct Trouble {
    pub message: String,
    /// In a row.
    pub failures: u32,
}

pub struct ShapePool {
    /// Absent for a shape that no pool is for. It gets a spare from its second use on, and no member.
    pub pool: Option<config::Pool>,
    /// Absent while its image cannot be had.
    pub shape: Option<Shape>,
    pub demand: Demand,
    pub last_claim: Instant,
    pub trouble: Option<Trouble>,
    pub retry_at: Instant,
    /// Each with whether it had come to rest when it was last looked at.
    slots: Vec<(Slot, bool)>,
    /// What the latest spare and the latest member came to.
    measured_bytes: [Option<u64>; 2],
    deaths_in_a_row: u32,
}

impl ShapePool {
    /// It is no pool's until it is assigned.
    pub fn new(shape: Option<Shape>) -> Self {
        Self {
            pool: None,
            shape,
            demand: Demand::new(0, 0, Duration::from_secs(1)),
            last_claim: Instant::now(),
            trouble: None,
            retry_at: Instant::now(),
            slots: Vec::new(),
            measured_bytes: [None; 2],
            deaths_in_a_row: 0,
        }
    }

    pub fn assign(&mut self, pool: &config::Pool) {
        self.demand.set_bounds(pool.min(), pool.max(), Duration::from_secs(pool.idle_seconds().into()));
        self.pool = Some(pool.clone());
    }

    pub fn count(&self, which: impl Fn(&Slot) -> bool) -> u32 {
        self.slots.iter().filter(|(slot, _)| which(slot)).count() as u32
    }

    pub fn at(&self, stage: Stage) -> u32 {
        self.count(|slot| slot.stage() == stage)
    }

    pub fn under_way(&self) -> u32 {
        self.count(|slot| !slot.is_at_rest())
    }

    pub fn furthest_stage(&self) -> Option<Stage> {
        self.slots.iter().map(|(slot, _)| slot.stage()).max()
    }

    /// The oldest of those that are furthest along.
    pub fn take(&mut self) -> Option<Slot> {
        let furthest = self.furthest_stage()?;
        let index = self.slots.iter().position(|(slot, _)| slot.stage() >= furthest)?;
        Some(self.slots.remove(index).0)
    }

    pub fn drain(&mut self) {
        self.slots.clear();
    }

    /// Drops the newest slot.
    pub fn shed(&mut self) {
        self.slots.pop();
    }

    /// Its slots are stale, and so is all that was learnt from them.
    pub fn reshape(&mut self, shape: Option<Shape>) {
        self.drain();
        (self.shape, self.trouble, self.retry_at, self.measured_bytes) =
            (shape, None, Instant::now(), [None; 2]);
    }

    /// The room that its next slot needs. Until one has been measured, any room is worth a try.
    pub fn next_bytes(&self) -> u64 {
        self.measured_bytes[usize::from(self.need() != Some(Need::Spare))].unwrap_or(0).max(1)
    }

    fn bytes_of_each(&self) -> impl Iterator<Item = u64> {
        self.slots.iter().map(|(slot, _)| match slot.is_at_rest() {
            true => slot.progress().memory_bytes,
            false => self.measured_bytes[usize::from(slot.is_member())].unwrap_or(GUESSED_BYTES),
        })
    }

    pub fn memory_bytes(&self) -> u64 {
        self.bytes_of_each().sum()
    }

    pub fn bytes_within_minimum(&self) -> u64 {
        self.bytes_of_each().take(self.demand.min as usize).sum()
    }

    /// Takes note of the slots that have come to rest or failed, and drops the members beyond the target.
    pub fn tend(&mut self, tier_health: &TierHealth) {
        let tier = self.shape.as_ref().map(Shape::tier);
        let note_start =
            |has_started| tier.into_iter().for_each(|tier| tier_health.note_start(tier, has_started));
        for (slot, was_at_rest) in std::mem::take(&mut self.slots) {
            let (is_at_rest, progress) = (slot.is_at_rest(), slot.progress());
            match progress.failure {
                Some(fault) if is_at_rest => self.note_death(fault.to_string()),
                Some(fault) => {
                    note_start(false);
                    self.note_failure(fault.to_string());
                }
                None => {
                    if is_at_rest && !was_at_rest {
                        self.note_success(&slot, progress.memory_bytes);
                        if slot.is_member() {
                            note_start(true);
                        }
                    }
                    self.slots.push((slot, is_at_rest));
                }
            }
        }
        let mut members = 0;
        self.slots.retain(|(slot, _)| {
            members += u32::from(slot.is_member());
            !slot.is_member() || members <= self.demand.target
        });
    }

    fn note_success(&mut self, slot: &Slot, memory_bytes: u64) {
        self.measured_bytes[usize::from(slot.is_member())] = Some(memory_bytes);
        // That a spare can be made does not show that a member can.
        if slot.is_member() || self.count(Slot::is_member) >= self.demand.target {
            self.trouble = None;
        }
    }

    fn note_death(&mut self, cause: String) {
        tracing::warn!(cause, "replacing a sandbox that waited for a task");
        // Those that die together count as one.
        let Some(lived) = Instant::now().checked_duration_since(self.retry_at) else { return };
        self.deaths_in_a_row = if lived < SHORT_LIFE { self.deaths_in_a_row.saturating_add(1) } else { 1 };
        self.retry_at = Instant::now() + backoff(self.deaths_in_a_row);
        if self.deaths_in_a_row > 2 {
            let message = format!("its sandboxes keep dying: {cause}");
            self.trouble = Some(Trouble { message, failures: self.deaths_in_a_row });
        }
    }

    pub fn note_failure(&mut self, message: String) {
        let failures = self.trouble.as_ref().map_or(1, |trouble| trouble.failures.saturating_add(1));
        let backoff = backoff(failures);
        tracing::warn!(failures, retry_in_seconds = backoff.as_secs(), "cannot refill a pool: {message}");
        (self.trouble, self.retry_at) = (Some(Trouble { message, failures }), Instant::now() + backoff);
    }

    /// What it lacks.
    pub fn need(&self) -> Option<Need> {
        let members = self.count(Slot::is_member);
        let wants_spare = self.pool.is_some() || self.demand.misses > 1;
        match members {
            _ if members < self.demand.min => Some(Need::Minimum),
            _ if wants_spare && members as usize == self.slots.len() => Some(Need::Spare),
            _ if members < self.demand.target => Some(Need::Growth),
            _ => None,
        }
    }

    /// In trouble, it tries one slot at a time.
    pub fn may_refill(&self, at_once: u32) -> bool {
        let at_once = if self.trouble.is_some() { 1 } else { at_once };
        self.shape.is_some() && self.retry_at <= Instant::now() && self.under_way() < at_once
    }

    /// Takes one step towards what it lacks.
    pub fn refill(&mut self, begin: impl FnOnce(Shape) -> Slot) {
        let (Some(need), Some(shape)) = (self.need(), self.shape.clone()) else { return };
        let spare = self.slots.iter().position(|(slot, _)| !slot.is_member());
        let slot = spare.map_or_else(|| begin(shape), |index| self.slots.remove(index).0);
        if need != Need::Spare {
            slot.promote();
        }
        self.slots.push((slot, false));
    }
}

fn backoff(failures: u32) -> Duration {
    LONGEST_BACKOFF.min(FIRST_BACKOFF * 2u32.pow(failures.saturating_sub(1).min(16)))
}
