//! Bounds the shape of JSON before it is parsed. A value can take thirty times the memory of its text.

pub const MAX_DEPTH: usize = 16;
/// Above the most arguments and files that one request may have.
pub const MAX_VALUES: usize = 500_000;

#[derive(Debug, PartialEq)]
pub enum Excess {
    Depth,
    Values,
}

/// Returns roughly how many values `text` has. Invalid JSON is left for the parser to refuse.
pub fn check(text: &[u8]) -> Result<usize, Excess> {
    let mut bytes = text.iter();
    let mut depth = 0usize;
    let mut values = 0;
    let mut in_string = false;
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => drop(bytes.next()),
            (false, b'[' | b'{') => (depth, values) = (depth + 1, values + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(Excess::Depth);
        }
        if values > MAX_VALUES {
            return Err(Excess::Values);
        }
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_outside_strings_counts() {
        let deep = "[".repeat(MAX_DEPTH + 1);
        assert_eq!(check(&deep.as_bytes()[1..]), Ok(MAX_DEPTH));
        assert_eq!(check(format!(r#"["\"{deep}"]"#).as_bytes()), Ok(1));
        assert_eq!(check(format!(r#"["\\",{deep}"#).as_bytes()), Err(Excess::Depth));
        assert_eq!(check("[],".repeat(MAX_VALUES).as_bytes()), Err(Excess::Values));
    }
}
