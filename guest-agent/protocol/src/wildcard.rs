//! Matches one file name against `*`, `?` and `[…]`.
//!
//! Patterns and names both come from a tenant. The `glob` crate takes exponential time on some pairs,
//! and `globset` would put a regex engine in every guest. This takes their lengths' product at worst.

#[derive(Debug, Clone, PartialEq)]
enum Token {
    AnyRun,
    /// One character that is in one of the ranges, or with `negated` in none.
    One {
        ranges: Vec<(char, char)>,
        negated: bool,
    },
}

#[derive(Debug, Clone)]
pub struct Wildcard(Vec<Token>);

impl Wildcard {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        if text.contains("**") {
            return Err("`**` must stand alone between slashes");
        }
        let characters = text.chars().collect::<Vec<_>>();
        let mut tokens = Vec::new();
        let mut rest = characters.as_slice();
        while let [first, after @ ..] = rest {
            let (token, after) = match first {
                '*' => (Token::AnyRun, after),
                '?' => (Token::One { ranges: Vec::new(), negated: true }, after),
                '[' => parse_class(after).ok_or("a `[` has no `]`")?,
                literal => (Token::One { ranges: vec![(*literal, *literal)], negated: false }, after),
            };
            tokens.push(token);
            rest = after;
        }
        Ok(Self(tokens))
    }

    pub fn matches(&self, name: &str) -> bool {
        let mut tokens = self.0.as_slice();
        let mut name = name.chars();
        // Only the latest `*` ever needs to take more, which is what keeps this from being exponential.
        let mut latest_run = None;
        loop {
            match (tokens, name.next()) {
                ([], None) => return true,
                ([Token::AnyRun], _) => return true,
                ([Token::AnyRun, rest @ ..], Some(character)) => {
                    latest_run = Some((tokens, name.clone()));
                    match rest {
                        [next, after @ ..] if next.accepts(character) => tokens = after,
                        _ => {}
                    }
                }
                ([next, rest @ ..], Some(character)) if next.accepts(character) => tokens = rest,
                _ => match latest_run.take() {
                    Some(resume) => (tokens, name) = resume,
                    None => return false,
                },
            }
        }
    }
}

impl Token {
    fn accepts(&self, character: char) -> bool {
        let Self::One { ranges, negated } = self else { return false };
        ranges.iter().any(|(low, high)| (low..=high).contains(&&character)) != *negated
    }
}

/// Takes what follows a `[`. A `]` that comes first is a member.
fn parse_class(text: &[char]) -> Option<(Token, &[char])> {
    let (negated, text) = text.strip_prefix(&['!']).map_or((false, text), |rest| (true, rest));
    let end = 1 + text.get(1..)?.iter().position(|character| *character == ']')?;
    let mut members = &text[..end];
    let mut ranges = Vec::new();
    loop {
        let (range, rest) = match members {
            [low, '-', high, rest @ ..] => ((*low, *high), rest),
            [only, rest @ ..] => ((*only, *only), rest),
            [] => return Some((Token::One { ranges, negated }, &text[end + 1..])),
        };
        ranges.push(range);
        members = rest;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn many_stars_take_no_time() {
        assert!(!Wildcard::parse(&format!("{}b", "*a".repeat(100))).unwrap().matches(&"a".repeat(255)));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]

        #[test]
        fn it_agrees_with_the_glob_crate(
            pattern in r"(\*?([abé?]|\[!?[a-b]{1,2}\]|\[a-é\]|\[\]a\])){0,4}\*?",
            name in r"[abé\]]{0,7}",
        ) {
            let expected = glob::Pattern::new(&pattern).unwrap().matches(&name);
            prop_assert_eq!(Wildcard::parse(&pattern).unwrap().matches(&name), expected);
        }
    }
}
