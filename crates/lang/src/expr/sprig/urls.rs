//! sprig's URLs, by the rules of Go's `net/url`. Unlike a browser it takes relative ones, and normalises
//! nothing but the scheme.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::function;
use crate::expr::function::{Args, Function, ok};
use crate::expr::value::{Fields, Value};
use crate::expr::{Result, fail, strings};

pub(super) const FUNCTIONS: &[Function] = &[
    function("urlParse", 1..=1, |_, a| parse(a.text(0)?).map_or_else(|| fail("the text is not a URL"), ok)),
    function("urlJoin", 1..=1, |_, a| join(a.map(0)?)),
];

const fn without(set: &AsciiSet, bytes: &[u8]) -> AsciiSet {
    let (mut set, mut at) = (set.union(AsciiSet::EMPTY), 0);
    while at < bytes.len() {
        set = set.remove(bytes[at]);
        at += 1;
    }
    set
}

// What is escaped in each part.
const USER: &AsciiSet = &without(NON_ALPHANUMERIC, b"-_.~$&+,;=");
const HOST: &AsciiSet = &without(USER, b"!'()*:[]<>\"");
const PATH: &AsciiSet = &without(USER, b"/:@");
const FRAGMENT: &AsciiSet = &without(PATH, b"?!()*");

fn parse(url: &str) -> Option<Fields> {
    let (url, fragment) = url.split_once('#').unwrap_or((url, ""));
    let is_scheme = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    };
    let (scheme, rest) = url.split_once(':').filter(|(scheme, _)| is_scheme(scheme)).unwrap_or(("", url));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    if url.contains(|c: char| c.is_ascii_control()) || (scheme.is_empty() && starts_like_scheme(rest)) {
        return None;
    }
    let (opaque, authority, path) = match rest.strip_prefix("//") {
        Some(rest) if !scheme.is_empty() || !rest.starts_with('/') => {
            let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            ("", authority, path)
        }
        None if !scheme.is_empty() && !rest.starts_with('/') => (rest, "", ""),
        _ => ("", "", rest),
    };
    let (user, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    let parts = [
        ("scheme", scheme.to_ascii_lowercase()),
        ("userinfo", user_info(user)?),
        ("host", unescape(host)?),
        ("hostname", unescape(host_name(host)?)?),
        ("path", unescape(path)?),
        ("query", query.to_owned()),
        ("opaque", opaque.to_owned()),
        ("fragment", unescape(fragment)?),
    ];
    Some(parts.into_iter().map(|(name, part)| (name.into(), part.into())).collect())
}

fn starts_like_scheme(path: &str) -> bool {
    path.split('/').next().is_some_and(|segment| segment.contains(':'))
}

/// Without the port and the brackets. `None` if `host` is not valid.
fn host_name(host: &str) -> Option<&str> {
    let (name, port) = match host.strip_prefix('[') {
        Some(rest) => rest.rsplit_once(']')?,
        None => host.split_at(host.rfind(':').unwrap_or(host.len())),
    };
    let is_port =
        port.strip_prefix(':').map_or(port.is_empty(), |port| port.bytes().all(|b| b.is_ascii_digit()));
    let is_allowed =
        |c: char| !c.is_ascii() || c.is_ascii_alphanumeric() || "%-_.~$&+,;=!'()*:[]<>\"".contains(c);
    (is_port && name.chars().all(is_allowed)).then_some(name)
}

/// `name:password`, each escaped anew.
fn user_info(text: &str) -> Option<String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._:~!$&'()*+,;=%@".contains(c);
    let escaped = |part: &str| Some(utf8_percent_encode(&unescape(part)?, USER).to_string());
    let parts = text.splitn(2, ':').map(escaped).collect::<Option<Vec<_>>>()?;
    text.chars().all(is_allowed).then(|| parts.join(":"))
}

fn unescape(text: &str) -> Option<String> {
    let is_escape =
        |after: &str| after.get(..2).is_some_and(|digits| digits.bytes().all(|b| b.is_ascii_hexdigit()));
    let is_valid = text.split('%').skip(1).all(is_escape);
    is_valid.then(|| strings::from_bytes(&percent_decode_str(text).collect::<Vec<_>>()))
}

fn join(parts: &Fields) -> Result<Value> {
    let part =
        |name: &str| parts.get(name).map_or(Ok(""), |part| Args::of(std::slice::from_ref(part)).text(0));
    let (scheme, host, path, opaque) = (part("scheme")?, part("host")?, part("path")?, part("opaque")?);
    let Some(user) = user_info(part("userinfo")?) else { return fail("the userinfo is not valid") };
    let around = |before: &str, part: &str, after: &str| {
        if part.is_empty() { String::new() } else { [before, part, after].concat() }
    };
    let mut url = around("", scheme, ":") + opaque;
    if opaque.is_empty() {
        if !host.is_empty() || !user.is_empty() || (!scheme.is_empty() && !path.is_empty()) {
            url += &format!("//{}{}", around("", &user, "@"), utf8_percent_encode(host, HOST));
        }
        if !host.is_empty() && !path.is_empty() && !path.starts_with('/') {
            url.push('/');
        } else if url.is_empty() && starts_like_scheme(path) {
            url.push_str("./");
        }
        url.extend(utf8_percent_encode(path, if path == "*" { FRAGMENT } else { PATH }));
    }
    let fragment = utf8_percent_encode(part("fragment")?, FRAGMENT).to_string();
    ok(url + &around("?", part("query")?, "") + &around("#", &fragment, ""))
}
