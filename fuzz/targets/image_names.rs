//! References, digests, public keys, and an image's passwd and group files.
#![cfg_attr(fuzzing, no_main)]
#![allow(clippy::unwrap_used)]

use embercell_fuzz::{parts, round_trip};
use embercell_images::signature::PublicKey;
use embercell_types::accounts::Accounts;
use embercell_types::digest::Digest;
use embercell_types::reference::Reference;

embercell_fuzz::target!(check);

fn check(data: &[u8]) {
    let texts: Vec<_> = parts(data).into_iter().map(String::from_utf8_lossy).collect();
    match texts.as_slice() {
        [user, passwd, group] => drop(Accounts::parse(passwd, group).resolve(user)),
        [text] => {
            if let Some(reference) = round_trip::<Reference>(text) {
                assert_eq!(reference.name().parse::<Reference>().unwrap(), reference);
                assert!(
                    reference
                        .repository
                        .split('/')
                        .all(|part| part != ".." && !part.contains(['?', '#', '%']))
                );
            }
            assert!(round_trip::<Digest>(text).is_none_or(|digest| digest.hex().len() == 64));
            let _ = (PublicKey::from_pem(text), embercell_vmm_manager::receipt::PublicKey::from_pem(text));
        }
        _ => {}
    }
}
