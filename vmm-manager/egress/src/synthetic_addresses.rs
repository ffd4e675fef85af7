//! The synthetic IPv4 addresses that a sandbox's DNS returns, which the gateway maps back to host names.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::Ipv4Addr;

use embercell_protocol::network::GATEWAY;
use embercell_types::egress::destination::Name;
use ipnet::Ipv4Net;

pub const RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);

/// Past this, the name that was handed out longest ago is forgotten.
const MAX_NAMES: usize = 8192;

#[derive(Default)]
pub struct SyntheticAddresses {
    names: HashMap<Ipv4Addr, Name>,
    addresses: HashMap<Name, Ipv4Addr>,
    by_age: VecDeque<Ipv4Addr>,
}

impl SyntheticAddresses {
    pub fn name_at(&self, address: Ipv4Addr) -> Option<&Name> {
        self.names.get(&address)
    }

    /// Returns the name's address, and whether it was newly assigned. Addresses are picked by hash, so the
    /// address of an evicted name most likely maps to that name again, or to none.
    pub fn address_for(&mut self, name: &Name) -> (Ipv4Addr, bool) {
        if let Some(address) = self.addresses.get(name) {
            return (*address, false);
        }
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let mut bits = hasher.finish() as u32;
        loop {
            let address = Ipv4Addr::from_bits(RANGE.addr().to_bits() | (bits & RANGE.hostmask().to_bits()));
            // Skip the first 256 addresses, which the sandbox's link uses, and those ending in 0 or 255,
            // which some programs reject.
            let is_usable =
                address.octets()[..3] != GATEWAY.octets()[..3] && !matches!(address.octets()[3], 0 | 255);
            if is_usable && !self.names.contains_key(&address) {
                self.insert(address, name.clone());
                return (address, true);
            }
            bits = bits.wrapping_add(1);
        }
    }

    pub fn insert(&mut self, address: Ipv4Addr, name: Name) {
        if self.names.contains_key(&address) || self.addresses.contains_key(&name) {
            return;
        }
        self.names.insert(address, name.clone());
        self.addresses.insert(name, address);
        self.by_age.push_back(address);
        if self.by_age.len() > MAX_NAMES
            && let Some(oldest) = self.by_age.pop_front().and_then(|address| self.names.remove(&address))
        {
            self.addresses.remove(&oldest);
        }
    }

    /// Returns every mapping, oldest first.
    pub fn all(&self) -> Vec<(Ipv4Addr, Name)> {
        self.by_age.iter().filter_map(|address| Some((*address, self.name_at(*address)?.clone()))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_has_an_address_of_its_own_and_the_table_is_bounded() {
        let mut table = SyntheticAddresses::default();
        let names: Vec<Name> =
            (0..3 * MAX_NAMES).map(|number| format!("n{number}.test").parse().unwrap()).collect();
        let addresses: Vec<_> = names.iter().map(|name| table.address_for(name).0).collect();
        assert!(addresses.iter().all(|address| RANGE.contains(address) && address.octets()[1..3] != [18, 0]));
        for (name, address) in names.iter().zip(addresses).skip(2 * MAX_NAMES) {
            assert_eq!((table.address_for(name), table.name_at(address)), ((address, false), Some(name)));
        }
        assert_eq!([table.names.len(), table.addresses.len(), table.all().len()], [MAX_NAMES; 3]);
    }
}
