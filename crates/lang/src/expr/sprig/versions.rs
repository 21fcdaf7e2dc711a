//! sprig's semantic versions. They are looser than the standard's, as `v1.2` is one, and their ranges are
//! not Cargo's, so the `semver` crate would give other answers.

use std::cmp::Ordering;
use std::fmt;
use std::sync::{Arc, LazyLock};

use regex::Regex;

use super::function;
use crate::expr::function::{Args, Function, ok};
use crate::expr::value::Value;
use crate::expr::{Result, fail};

/// The limits of the library that sprig uses.
const MAX_VERSION_BYTES: usize = 256;
const MAX_RANGE_BYTES: usize = 512;

pub(super) const FUNCTIONS: &[Function] = &[
    function("semver", 1..=1, |_, a| Version::parse(a.text(0)?).map(Value::from)),
    function("semverCompare", 2..=2, |_, a| ok(is_in(&Version::parse(a.text(1)?)?, a.text(0)?)?)),
];

/// `Compare`, `Equal` and `String` are with the methods of a time, which has them too.
pub(in crate::expr) const METHODS: &[Function] = &[
    function("Major", 0..=0, |_, a| ok(version(a, 0)?.numbers[0])),
    function("Minor", 0..=0, |_, a| ok(version(a, 0)?.numbers[1])),
    function("Patch", 0..=0, |_, a| ok(version(a, 0)?.numbers[2])),
    function("Prerelease", 0..=0, |_, a| ok(&*version(a, 0)?.prerelease)),
    function("Metadata", 0..=0, |_, a| ok(&*version(a, 0)?.metadata)),
    function("Original", 0..=0, |_, a| ok(&*version(a, 0)?.original)),
    function("IncMajor", 0..=0, |_, a| version(a, 0)?.next(0)),
    function("IncMinor", 0..=0, |_, a| version(a, 0)?.next(1)),
    function("IncPatch", 0..=0, |_, a| version(a, 0)?.next(2)),
    function("SetPrerelease", 1..=1, |_, a| {
        Version { prerelease: a.text(1)?.to_owned(), ..version(a, 0)?.clone() }.checked()
    }),
    function("SetMetadata", 1..=1, |_, a| {
        Version { metadata: a.text(1)?.to_owned(), ..version(a, 0)?.clone() }.checked()
    }),
    function("LessThan", 1..=1, |_, a| ok(compare(a)?.is_lt())),
    function("LessThanEqual", 1..=1, |_, a| ok(compare(a)?.is_le())),
    function("GreaterThan", 1..=1, |_, a| ok(compare(a)?.is_gt())),
    function("GreaterThanEqual", 1..=1, |_, a| ok(compare(a)?.is_ge())),
];

fn version(a: Args<'_>, index: usize) -> Result<&Version> {
    if let Value::Version(version) = a.at(index) { Ok(version) } else { a.wrong(index, "a sprig.semver()") }
}

pub(in crate::expr) fn compare(a: Args<'_>) -> Result<Ordering> {
    Ok(version(a, 0)?.compare(version(a, 1)?))
}

#[derive(Debug, Clone, PartialEq)]
pub(in crate::expr) struct Version {
    numbers: [i64; 3],
    prerelease: String,
    metadata: String,
    original: String,
}

impl Version {
    fn parse(text: &str) -> Result<Self> {
        let version = if text.len() <= MAX_VERSION_BYTES { Self::read(text) } else { None };
        version.map_or_else(|| fail("invalid semantic version"), Ok)
    }

    fn read(text: &str) -> Option<Self> {
        fn cut(text: &str, mark: char) -> Option<(&str, &str)> {
            let is_label = |label: &str| {
                let is_padded =
                    label.len() > 1 && label.starts_with('0') && label.bytes().all(|b| b.is_ascii_digit());
                !label.is_empty()
                    && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
                    && !(mark == '-' && is_padded)
            };
            text.split_once(mark)
                .map_or(Some((text, "")), |both| both.1.split('.').all(is_label).then_some(both))
        }
        let (rest, metadata) = cut(text.strip_prefix('v').unwrap_or(text), '+')?;
        let (rest, prerelease) = cut(rest, '-')?;
        let mut numbers = [0; 3];
        for (number, digits) in numbers.iter_mut().zip(rest.splitn(3, '.')) {
            *number = digits.parse().ok()?;
        }
        Some(Self {
            numbers,
            prerelease: prerelease.into(),
            metadata: metadata.into(),
            original: text.into(),
        })
    }

    fn checked(self) -> Result<Value> {
        let prefix = if self.original.starts_with('v') { "v" } else { "" };
        Self::parse(&format!("{prefix}{self}")).map(Value::from)
    }

    /// The next patch of a prerelease is its release.
    fn next(&self, place: usize) -> Result<Value> {
        let mut numbers = self.numbers;
        numbers[place] = numbers[place].wrapping_add(i64::from(place < 2 || self.prerelease.is_empty()));
        numbers[place + 1..].fill(0);
        Self { numbers, prerelease: String::new(), metadata: String::new(), ..self.clone() }.checked()
    }

    fn compare(&self, other: &Self) -> Ordering {
        let key = |version: &Self| (version.numbers, version.prerelease.is_empty());
        key(self).cmp(&key(other)).then_with(|| labels(&self.prerelease).cmp(labels(&other.prerelease)))
    }
}

/// Numbers sort before words, as `Ok` does before `Err`.
fn labels(prerelease: &str) -> impl Iterator<Item = std::result::Result<u64, &str>> {
    prerelease.split('.').map(|label| label.parse().map_err(|_| label))
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.numbers;
        write!(f, "{major}.{minor}.{patch}")?;
        let parts = [('-', &self.prerelease), ('+', &self.metadata)];
        parts
            .iter()
            .filter(|(_, part)| !part.is_empty())
            .try_for_each(|(mark, part)| write!(f, "{mark}{part}"))
    }
}

impl From<Version> for Value {
    fn from(version: Version) -> Value {
        Value::Version(Arc::new(version))
    }
}

/// `range` is alternatives between `||`, each of bounds that must all hold.
fn is_in(version: &Version, range: &str) -> Result<bool> {
    static SPAN: LazyLock<Regex> = LazyLock::new(|| pattern(r"([\w.*+-]+)\s+-\s+([\w.*+-]+)"));
    if range.len() > MAX_RANGE_BYTES {
        return fail("the range is too long");
    }
    let mut matched = false;
    for alternative in SPAN.replace_all(range, ">=$1 <=$2").split("||") {
        let Some(bounds) = bounds(alternative) else { return fail("invalid range of versions") };
        let takes_prereleases = bounds.iter().any(|bound| !bound.version.prerelease.is_empty());
        matched |= (takes_prereleases || version.prerelease.is_empty())
            && bounds.iter().all(|bound| bound.admits(version));
    }
    Ok(matched)
}

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is valid")
}

struct Bound<'r> {
    operator: &'r str,
    version: Version,
    /// How many of the numbers are written, before the first that is left out or is `x` or `*`.
    given: usize,
}

fn bounds(text: &str) -> Option<Vec<Bound<'_>>> {
    static BOUND: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"^\s*(!=|>=|=>|<=|=<|~>|[=<>~^]|)\s*v?([0-9xX*]+(?:\.[0-9xX*]+){0,2})([-+][-+.0-9A-Za-z]+)?(\s*,|\s+|$)",
        )
    });
    let (mut bounds, mut rest) = (Vec::new(), text);
    loop {
        let groups = BOUND.captures(rest)?;
        let group = |index| groups.get(index).map_or("", |group| group.as_str());
        let given: Vec<_> =
            group(2).split('.').take_while(|number| !matches!(*number, "x" | "X" | "*")).collect();
        let numbers = if given.is_empty() { "0".to_owned() } else { given.join(".") };
        bounds.push(Bound {
            operator: group(1),
            version: Version::read(&(numbers + group(3)))?,
            given: given.len(),
        });
        let is_last = !group(4).ends_with(',');
        rest = &rest[group(0).len()..];
        if is_last && rest.is_empty() {
            return Some(bounds);
        }
    }
}

impl Bound<'_> {
    fn admits(&self, version: &Version) -> bool {
        let order = version.compare(&self.version);
        let (theirs, ours) = (version.numbers, self.version.numbers);
        let by_first = |count: usize| theirs[..count].cmp(&ours[..count]);
        let is_near = || match self.given {
            0 | 3 if ours == [0; 3] => true,
            given => by_first(given.min(2)).is_eq(),
        };
        match (self.operator, self.given) {
            ("" | "=", 3) => order.is_eq(),
            ("" | "=" | "~" | "~>", _) => order.is_ge() && is_near(),
            ("^", given) => {
                let first_set = ours.iter().position(|number| *number > 0).map_or(3, |at| at + 1);
                order.is_ge() && by_first(if given == 0 { 3 } else { first_set.min(given) }).is_eq()
            }
            ("!=", 1) => by_first(1).is_ne(),
            ("!=", 2) => by_first(2).is_ne() || version.prerelease != self.version.prerelease,
            ("!=", _) => order.is_ne(),
            (">", given @ (1 | 2)) => by_first(given).is_gt(),
            (">", _) => order.is_gt(),
            ("<", _) => order.is_lt(),
            (">=" | "=>", _) => order.is_ge(),
            (_, 3) => order.is_le(),
            (_, given) => by_first(if given == 1 { 1 } else { 2 }).is_le(),
        }
    }
}
