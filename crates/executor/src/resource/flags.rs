//! The part of kubectl's command line that `resource.flags` may use. The rest is refused by name.

use anyhow::{Context, Result, bail};

#[derive(Debug, Default, PartialEq)]
pub struct Flags {
    /// A resource type, and the name of one if it is given.
    pub targets: Vec<(String, Option<String>)>,
    pub namespace: Option<String>,
    pub selector: Option<String>,
    pub field_selector: Option<String>,
    pub all: bool,
    pub ignore_not_found: bool,
    pub force: bool,
    pub no_wait: bool,
    pub lenient: bool,
    pub cascade: Option<String>,
    pub grace_period: Option<u32>,
    pub field_manager: Option<String>,
    pub subresource: Option<String>,
    /// Of a patch.
    pub strategy: Option<String>,
}

impl Flags {
    pub fn parse<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut flags = Self::default();
        let mut positional = Vec::new();
        let mut words = words.into_iter();
        while let Some(word) = words.next() {
            if !word.starts_with('-') {
                positional.push(word);
                continue;
            }
            let (name, attached) =
                word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let on = attached != Some("false");
            let mut value = || {
                attached
                    .or_else(|| words.next())
                    .map(str::to_owned)
                    .with_context(|| format!("{name} needs a value"))
            };
            match name {
                "-n" | "--namespace" => flags.namespace = Some(value()?),
                "-l" | "--selector" => flags.selector = Some(value()?),
                "--field-selector" => flags.field_selector = Some(value()?),
                "--field-manager" => flags.field_manager = Some(value()?),
                "--subresource" => flags.subresource = Some(value()?),
                "--type" => flags.strategy = Some(value()?),
                "--grace-period" => {
                    flags.grace_period = value()?.parse::<i32>().context(word.to_owned())?.try_into().ok()
                }
                "--cascade" => flags.cascade = attached.map(str::to_owned),
                "--all" => flags.all = on,
                "--ignore-not-found" => flags.ignore_not_found = on,
                "--force" => flags.force = on,
                "--wait" => flags.no_wait = !on,
                "--validate" => flags.lenient = matches!(attached, Some("false" | "ignore" | "warn")),
                // Every apply is on the server, and takes over the fields that it sets.
                "--server-side" | "--force-conflicts" | "--overwrite" | "--save-config" if on => {}
                _ => bail!("the flag {word} is not supported"),
            }
        }
        flags.targets = match positional.as_slice() {
            [kind] if !kind.contains('/') => vec![((*kind).to_owned(), None)],
            [kind, names @ ..] if !kind.contains('/') => {
                names.iter().map(|name| ((*kind).to_owned(), Some((*name).to_owned()))).collect()
            }
            pairs => {
                let split = |pair: &&str| {
                    pair.split_once('/').map(|(kind, name)| (kind.to_owned(), Some(name.to_owned())))
                };
                pairs
                    .iter()
                    .map(split)
                    .collect::<Option<_>>()
                    .context("expected TYPE NAME... or TYPE/NAME...")?
            }
        };
        Ok(flags)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_that_a_manifest_may_use_is_understood() {
        for flag in tiphys_model::exec::RESOURCE_FLAGS.split_whitespace() {
            assert!(Flags::parse([flag, "1"]).is_ok(), "{flag}");
        }
    }
}
