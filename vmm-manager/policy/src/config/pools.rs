//! Validates `[[pools]]`, the warm pools that the operator asks for.

use embercell_types::record::Size;

use super::settings::{Capacity, Config, Pool};

/// Each pooled instance takes a user id, and a `state_dir` has 8192 of those.
const MAX_POOL_SIZE: u32 = 4096;

pub(super) fn mistakes(config: &Config) -> Vec<String> {
    let mut found = Vec::new();
    for (index, pool) in config.pools.iter().enumerate() {
        let mut note = |key: &str, mistake: String| found.push(format!("pools[{index}]{key}: {mistake}"));
        if let Some(name) = pool.size.as_ref().filter(|_| pool.size(config).is_none()) {
            let known: Vec<&str> = config.sizes.keys().map(String::as_str).collect();
            note(".size", format!("[sizes] has no {name:?}, only {}", known.join(", ")));
        }
        let exceeds = |size: &Size| {
            let Capacity { cpus, memory_mib, disk_mib, .. } = config.capacity;
            let limits = [(cpus, size.cpus), (memory_mib, size.memory_mib), (disk_mib, size.disk_mib)];
            limits.into_iter().any(|(most, amount)| most.is_some_and(|most| amount > most))
        };
        if pool.size.is_some() && pool.size(config).as_ref().is_some_and(exceeds) {
            note(".size", "is beyond [capacity], so no task could have it".into());
        }
        if config.tiers.runtime(pool.tier).is_none() {
            note(".tier", format!("{} is disabled", pool.tier));
        }
        for (key, value) in [(".min", pool.min), (".max", pool.max)] {
            if value > Some(MAX_POOL_SIZE) {
                note(key, format!("must be at most {MAX_POOL_SIZE}"));
            }
        }
        if pool.min() > pool.max() {
            note(".min", format!("is above max, which is {}", pool.max()));
        }
        if pool.idle_seconds() == 0 {
            note(".idle_seconds", "must be at least 1".into());
        }
        let is_alike = |other: &Pool| {
            (other.image(config), other.tier, other.size(config))
                == (pool.image(config), pool.tier, pool.size(config))
        };
        if let Some(first) = config.pools[..index].iter().position(is_alike) {
            note("", format!("has the same image, tier and size as pools[{first}]"));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_one_small_pool_and_either_bound_may_stand_alone() {
        let bounds = |text| {
            let pools = Config::parse(text).unwrap().pools;
            pools.iter().map(|pool| (pool.min(), pool.max())).collect::<Vec<_>>()
        };
        assert_eq!(bounds(""), [(2, 8)]);
        assert_eq!(bounds("pools = []"), []);
        assert_eq!(bounds("[[pools]]\nmin = 20\n[[pools]]\nsize = 'large'\nmax = 1"), [(20, 20), (1, 1)]);
    }

    #[test]
    fn each_mistake_in_each_pool_is_named() {
        let text = "tiers.trusted.runtime = 'disabled'
            pools = [{ mni = 1, min = 3, max = 2 }, { size = 'huge', tier = 'trusted', idle_seconds = 0 },
                     { image = 'base', size = 'small', min = -1, max = 5000 }]";
        let mistakes = Config::parse(text).unwrap_err();
        let mut keys: Vec<_> =
            mistakes.iter().map(|mistake| &mistake["pools".len()..mistake.find(':').unwrap()]).collect();
        keys.sort();
        assert_eq!(keys.join(" "), "[0].min [0].mni [1].idle_seconds [1].size [1].tier [2] [2].max [2].min");
        for (text, hint) in [
            ("[pools]\nmin = 1", "[[pools]]"),
            ("capacity.cpus = 1\n[[pools]]\nsize = 'large'", "[capacity]"),
        ] {
            assert!(Config::parse(text).unwrap_err()[0].contains(hint), "{text}");
        }
    }
}
