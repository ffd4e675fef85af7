//! The config file.
#![cfg_attr(fuzzing, no_main)]

use embercell_policy::config::Config;

embercell_fuzz::target!(check);

fn check(data: &[u8]) {
    assert!(Config::parse(&String::from_utf8_lossy(data)).err().is_none_or(|mistakes| !mistakes.is_empty()));
}
