//! Two links, joined by connections that break.
#![cfg(test)]

use std::time::Duration;

use embercell_protocol::link::{Link, Reader};
use embercell_protocol::stream::WINDOW_BYTES;
use proptest::prelude::*;
use tokio::io::{AsyncReadExt, copy, duplex, split};
use tokio::sync::mpsc;

/// Joins two links until `budget` bytes have passed in either direction, which may be in mid-frame.
async fn connect(left: &Link, right: &Link, budget: u64) {
    let (left_end, left_wire) = duplex(4096);
    let (right_end, right_wire) = duplex(4096);
    let (from_left, mut to_left) = split(left_wire);
    let (from_right, mut to_right) = split(right_wire);
    let mut from_left = from_left.take(budget);
    let mut from_right = from_right.take(budget);
    let no_messages = || mpsc::unbounded_channel::<()>().1;
    tokio::select! {
        error = left.run(left_end, no_messages(), |_: Option<()>| {}) => panic!("{error}"),
        error = right.run(right_end, no_messages(), |_: Option<()>| {}) => panic!("{error}"),
        _ = copy(&mut from_left, &mut to_right) => {}
        _ = copy(&mut from_right, &mut to_left) => {}
    }
}

async fn read_to_end(reader: &mut Reader) -> Vec<u8> {
    let mut all = Vec::new();
    while let Some(bytes) = reader.next().await {
        all.extend_from_slice(&bytes);
    }
    all
}

/// The clock is paused, so this deadline passes only when everything is stuck.
fn run_unless_stuck<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime
        .unwrap()
        .block_on(async { tokio::time::timeout(Duration::from_secs(1), work).await.expect("stuck") })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn no_byte_is_lost_or_repeated_across_broken_connections(
        size in 0..3 * WINDOW_BYTES,
        budgets in prop::collection::vec(prop_oneof![1..40u64, 1..700_000u64], 0..12),
    ) {
        let sent: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        let left = Link::default();
let right = Link::default();
        let writer = left.writer(1);
let mut reader = right.reader(1);
        let received = run_unless_stuck(async {
            let write = async {
                writer.write(&sent).await;
                writer.end();
            };
            let connections = async {
                for budget in budgets.into_iter().chain([u64::MAX]) {
                    connect(&left, &right, budget).await;
                }
            };
            tokio::select! {
                ((), received) = async { tokio::join!(write, read_to_end(&mut reader)) } => received,
                () = connections => unreachable!(),
            }
        });
        prop_assert!(received == sent);
    }

    /// The guest echoes. Each host keeps only what it has read, and dies when its connection breaks.
    #[test]
    fn no_byte_is_lost_or_repeated_across_restarts_of_one_side(
        size in 0..4 * WINDOW_BYTES,
        budgets in prop::collection::vec(prop_oneof![1..40u64, 1..900_000u64], 0..8),
    ) {
        let sent: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        let guest = Link::default();
let mut stored = Vec::new();
        let mut input = guest.reader(1);
let output = guest.writer(2);
        let echo = async {
            while let Some(bytes) = input.next().await {
                output.write(&bytes).await;
            }
            output.end();
        };
        let hosts = async {
            for budget in budgets.into_iter().chain([u64::MAX]) {
                let host = Link::default();
                let writer = host.resume_writer(1);
let mut reader = host.resume_reader(2, stored.len() as u64);
                let write = async {
                    writer.write(&sent).await;
                    writer.end();
                };
                let read = async {
                    while let Some(bytes) = reader.next().await {
                        stored.extend_from_slice(&bytes);
                    }
                    assert!(!reader.has_skipped());
                };
                tokio::select! {
                    _ = async { tokio::join!(write, read) } => {}
                    () = connect(&host, &guest, budget) => {}
                }
            }
        };
        run_unless_stuck(async { tokio::join!(echo, hosts) });
        prop_assert!(stored == sent);
    }
}

#[test]
fn a_stream_that_nobody_reads_stops_only_its_own_writer() {
    let left = Link::default();
    let right = Link::default();
    let flood = left.writer(1);
    let _unread = right.reader(1);
    let writer = left.writer(2);
    let mut reader = right.reader(2);
    let bytes = vec![1; 4 * WINDOW_BYTES];
    let received = run_unless_stuck(async {
        let write = async {
            writer.write(&bytes).await;
            writer.end();
        };
        tokio::select! {
            () = flood.write(&bytes[..=WINDOW_BYTES]) => panic!("the window did not hold the writer back"),
            ((), received) = async { tokio::join!(write, read_to_end(&mut reader)) } => received,
            () = connect(&left, &right, u64::MAX) => unreachable!(),
        }
    });
    assert!(received == bytes);
}
