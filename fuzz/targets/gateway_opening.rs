//! A guest's first bytes on a connection, and the same as a DNS query.
#![cfg_attr(fuzzing, no_main)]

use embercell_egress::gateway::fuzzing::{Opening, answer, read};

embercell_fuzz::target!(check);

fn check(data: &[u8]) {
    // How the bytes were cut into packets must not let a name slip by unread.
    if read(&data[..data.len() / 2]) == Opening::Other {
        assert_eq!(read(data), Opening::Other);
    }
    if let Some(reply) = answer(data, &embercell_fuzz::sandbox()) {
        assert!(reply.len() <= 512 && reply[..2] == data[..2]);
    }
}
