//! Writes the choices that `setup` was given into the config file, and keeps all else that is in it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use embercell_policy::config::Config;
use embercell_sys::error::{IoContext, unless_missing};
use embercell_types::record::Runtime;
use toml_edit::{DocumentMut, Item, Table, value};

pub fn record(path: &Path, untrusted_runtime: Option<Runtime>, allow_outdated_runtime: bool) -> Result<()> {
    let before = unless_missing(fs::read_to_string(path)).at("read", path)?.unwrap_or_default();
    let after = edit(&before, untrusted_runtime, allow_outdated_runtime)
        .with_context(|| format!("cannot change {}", path.display()))?;
    if after != before {
        fs::create_dir_all(path.parent().unwrap_or(Path::new(".")))
            .and_then(|()| fs::write(path, after))
            .at("write", path)?;
        eprintln!("Wrote {}.", path.display());
    }
    Ok(())
}

fn edit(text: &str, untrusted_runtime: Option<Runtime>, allow_outdated_runtime: bool) -> Result<String> {
    let mut document: DocumentMut = text.parse()?;
    if allow_outdated_runtime {
        document["allow_outdated_runtime"] = value(true);
    }
    if let Some(runtime) = untrusted_runtime {
        let mut item = document.as_item_mut();
        for name in ["tiers", "untrusted"] {
            let mut table = Table::new();
            table.set_implicit(true);
            // A header of its own would capture the commented keys that follow `[tiers]`.
            table.set_dotted(name == "untrusted");
            item = item[name].or_insert(Item::Table(table));
            ensure!(item.is_table_like(), "{name} is not a table");
        }
        item["runtime"] = value(runtime.to_string());
    }
    let text = document.to_string();
    Config::parse(&text).map_err(|mistakes| anyhow!(mistakes.join("; ")))?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use embercell_types::request::Tier;

    use super::*;

    #[test]
    fn the_runtime_is_set_however_the_file_is_written_and_comments_stay() {
        for text in [
            "",
            "[limits]\nprocesses = 9\n",
            "tiers.untrusted.runtime = 'firecracker'\n",
            "tiers = { trusted = {} }\n",
        ] {
            let edited = edit(&format!("# mine\n{text}"), Some(Runtime::Gvisor), true).unwrap();
            let config = Config::parse(&edited).unwrap();
            assert_eq!(config.tiers.runtime(Tier::Untrusted), Some(Runtime::Gvisor), "{edited}");
            assert!(config.allow_outdated_runtime && edited.contains("# mine"), "{edited}");
        }
    }

    #[test]
    fn a_change_that_would_invert_the_tiers_is_refused() {
        assert!(edit("tiers.standard.runtime = 'firecracker'", Some(Runtime::Gvisor), false).is_err());
        assert!(edit("tiers = 5", Some(Runtime::Gvisor), false).is_err());
    }
}
