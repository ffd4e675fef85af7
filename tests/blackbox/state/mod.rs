//! What is kept under `state_dir`. No runtime has a part in that, so gVisor serves.

mod audit;
mod formats;
mod keeping;
