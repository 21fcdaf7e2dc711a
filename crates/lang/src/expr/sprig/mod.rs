//! The sprig library, under `sprig.`.
//!
//! Many sprig functions swallow an error, and give a zero value or the error's text. Some of those have
//! a `must` twin that fails instead; for the others the twin is only a second name.

mod collections;
mod dates;
mod decimal;
mod encoding;
mod numbers;
mod random;
mod secrets;
mod text;
mod urls;
mod versions;
mod words;

use std::ops::RangeInclusive;

pub(super) use versions::{METHODS as VERSION_METHODS, Version, compare as compare_versions};

use super::function::{self as plain, Body, Function};

pub(super) const TABLES: [&[Function]; 10] = [
    text::FUNCTIONS,
    words::FUNCTIONS,
    encoding::FUNCTIONS,
    numbers::FUNCTIONS,
    collections::FUNCTIONS,
    dates::FUNCTIONS,
    random::FUNCTIONS,
    secrets::FUNCTIONS,
    urls::FUNCTIONS,
    versions::FUNCTIONS,
];

/// What Argo has and Tiphys refuses. A lookup in DNS, or the search for a key, would hold up every other
/// run of the worker, and is done again at each reload.
pub(super) const UNSUPPORTED: &[&str] = &[
    "getHostByName",
    "genPrivateKey",
    "buildCustomCert",
    "genCA",
    "genCAWithKey",
    "genSelfSignedCert",
    "genSelfSignedCertWithKey",
    "genSignedCert",
    "genSignedCertWithKey",
];

const fn function(name: &'static str, arity: RangeInclusive<usize>, body: Body) -> Function {
    plain::function(name, arity, body).of_sprig()
}

const fn accessor(name: &'static str, arity: RangeInclusive<usize>, body: Body) -> Function {
    plain::accessor(name, arity, body).of_sprig()
}

const ALIASES: &[(&str, &str)] = &[
    ("biggest", "max"),
    ("date_in_zone", "dateInZone"),
    ("date_modify", "dateModify"),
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

fn exact(name: &str) -> Option<&'static Function> {
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, name)| name);
    TABLES.iter().find_map(|table| plain::find(table, name))
}
