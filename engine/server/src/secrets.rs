//! Keeping plugins' options out of what clients are told.

use std::cmp::Reverse;

/// Shorter texts turn up in any message, and keep no secret.
const LEAST_BYTES: usize = 3;
const MASK: &str = "***";

pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    /// A plugin may quote a value as it is or escaped, or only a part, such as a URL's password.
    pub(crate) fn new(values: impl IntoIterator<Item = String>) -> Self {
        let mut all = vec![];
        for value in values {
            let parts = value.split(|it: char| it.is_whitespace() || ":/@?&=;,".contains(it));
            for text in parts.chain([&*value]).filter(|text| text.len() >= LEAST_BYTES) {
                let decoded = percent_encoding::percent_decode_str(text).decode_utf8_lossy();
                let escaped = format!("{text:?}");
                all.extend([text, &escaped[1..escaped.len() - 1], &decoded].map(String::from));
            }
        }
        all.sort_by_key(|text| Reverse(text.len()));
        Self(all)
    }

    pub(crate) fn hide(&self, message: &str) -> String {
        self.0.iter().fold(message.into(), |message, secret| message.replace(secret, MASK))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_hidden_whole_in_parts_and_escaped() {
        let secrets = Secrets::new(["redis://bob:p%40ss\"w@db:1", "7"].map(String::from));
        for (message, told) in [
            ("cannot reach redis://bob:p%40ss\"w@db:1 in 7 s", "cannot reach *** in 7 s"),
            ("bob has not the password p@ss\"w", "*** has not the password ***"),
            (r#"bad: "p%40ss\"w""#, r#"bad: "***""#),
        ] {
            assert_eq!(secrets.hide(message), told);
        }
    }
}
