//! Rules for names that several crates must agree on.

pub const MAX_OBJECT_NAME: usize = 253;

/// Whether Kubernetes could hold an object of this name. Such a name is also safe in a URL and as a file's.
pub fn is_object_name(name: &str) -> bool {
    name.len() <= MAX_OBJECT_NAME && has_object_name_characters(name)
}

/// The same at any length: lower-case letters, digits, `-` and `.`, with a letter or a digit at each end and
/// around each dot.
pub fn has_object_name_characters(name: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.split('.').all(|part| {
        part.starts_with(is_edge) && part.ends_with(is_edge) && part.chars().all(|c| is_edge(c) || c == '-')
    })
}

/// The file that tells the other members of a containerSet that this one has ended.
pub fn exit_file(container: &str) -> String {
    format!("{container}.exit")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_objects_name_is_a_dns_subdomain() {
        for name in ["a", "0", "a-b.c--1", &"a".repeat(253)] {
            assert!(is_object_name(name), "{name}");
        }
        for name in ["", "A", "a_b", "-a", "a-", "a.", "..", "a.-b", "a/b", "é", &"a".repeat(254)] {
            assert!(!is_object_name(name), "{name}");
        }
    }
}
