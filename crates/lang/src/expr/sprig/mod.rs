//! The part of the sprig library that manifests use, under `sprig.`.
//!
//! Many sprig functions swallow an error and give a zero value. Those have a `must` twin that
//! fails instead; for the others the twin is only a second name.

mod collections;
mod dates;
mod encoding;
mod numbers;
mod random;
mod text;

use super::function::{self, Function};

pub(super) static TABLES: [&[Function]; 6] = [
    text::FUNCTIONS,
    encoding::FUNCTIONS,
    numbers::FUNCTIONS,
    collections::FUNCTIONS,
    dates::FUNCTIONS,
    random::FUNCTIONS,
];

/// What Argo has of sprig, and Tiphys refuses.
pub(super) const UNSUPPORTED: &[&str] = &[
    "abbrevboth",
    "untitle",
    "initials",
    "swapcase",
    "shuffle",
    "wrap",
    "wrapWith",
    "hello",
    "durationRound",
    "typeOf",
    "typeIs",
    "typeIsLike",
    "getHostByName",
    "b32enc",
    "b32dec",
    "bcrypt",
    "htpasswd",
    "genPrivateKey",
    "derivePassword",
    "buildCustomCert",
    "genCA",
    "genCAWithKey",
    "genSelfSignedCert",
    "genSelfSignedCertWithKey",
    "genSignedCert",
    "genSignedCertWithKey",
    "encryptAES",
    "decryptAES",
    "semver",
    "semverCompare",
    "urlParse",
    "urlJoin",
];

const ALIASES: &[(&str, &str)] = &[
    ("biggest", "max"),
    ("date_in_zone", "dateInZone"),
    ("date_modify", "dateModify"),
    ("int64", "int"),
    ("must_date_modify", "mustDateModify"),
    ("osBase", "base"),
    ("osClean", "clean"),
    ("osDir", "dir"),
    ("osExt", "ext"),
    ("osIsAbs", "isAbs"),
    ("push", "append"),
    ("trimall", "trimAll"),
    ("tuple", "list"),
];

pub(super) fn find(name: &str) -> Option<&'static Function> {
    exact(name).or_else(|| {
        let (initial, rest) = name.strip_prefix("must")?.split_at_checked(1)?;
        exact(&format!("{}{rest}", initial.to_lowercase()))
    })
}

/// expr has functions of the same names.
pub(super) fn has(function: &Function) -> bool {
    exact(function.name).is_some_and(|own| std::ptr::eq(own, function))
}

fn exact(name: &str) -> Option<&'static Function> {
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, name)| name);
    TABLES.iter().find_map(|table| function::find(table, name))
}
