//! Tests of the `embercell` on PATH, with the real Firecracker. They need root and KVM: see `tests/run`.
#![cfg(test)]

mod api;
mod cli;
mod clones;
mod commands;
mod files;
mod fixture;
mod isolation;
mod lifecycle;
mod limits;
mod startup;
mod streams;
