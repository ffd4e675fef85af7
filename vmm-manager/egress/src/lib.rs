//! What a sandbox may reach, and the gateway that takes it there. `docs/networking.md` describes the whole.
//!
//! Each module imports only those before it in this list: `address`, `destination`, `entry`, `ledger`,
//! `rules`, `secret`, `authority`, `proxy`, `resolver`, `stand_ins`, `wire`, `gateway`.

/// Reads and writes a type as the text that it parses and displays.
macro_rules! spelled_as_text {
    ($($name:ty),*) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl schemars::JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                String::json_schema(generator)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = String::deserialize(deserializer)?;
                text.parse().map_err(|problem| serde::de::Error::custom(format_args!("{text:?} {problem}")))
            }
        }
    )*};
}

pub mod address;
pub mod authority;
pub mod destination;
pub mod entry;
pub mod gateway;
pub mod ledger;
pub mod proxy;
pub mod resolver;
pub mod rules;
pub mod secret;
pub mod stand_ins;
pub mod wire;
