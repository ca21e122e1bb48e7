//! A plugin's options: values from the environment, and secrets.

use std::collections::BTreeMap;
use std::env;

use crate::base::{Error, Result};

/// What a value starts with to name an environment variable that holds the real one.
const FROM_VARIABLE: &str = "env:";
/// Words that make an option a secret even if its plugin does not say so.
const SECRET_WORDS: [&str; 7] =
    ["apikey", "credentials", "passphrase", "passwd", "password", "secret", "token"];

pub(super) type Options = BTreeMap<String, String>;

/// The values that the plugin gets.
pub(super) fn resolve(given: &[(&str, &str)]) -> Result<Options> {
    let resolve = |&(name, value): &(&str, &str)| {
        let Some(variable) = value.strip_prefix(FROM_VARIABLE) else {
            return Ok((name.into(), value.into()));
        };
        // The error of `env::var` would quote the value.
        let value = env::var(variable).map_err(|_| {
            Error::invalid(format_args!(
                "the option `{name}` names the environment variable `{variable}`, \
                 which is not set or not UTF-8"
            ))
        });
        Ok((name.into(), value?))
    };
    given.iter().map(resolve).collect()
}

/// Whether storing an option as it was given would store a secret.
pub(super) fn reveals_secret(name: &str, value: &str, declared: &[String]) -> bool {
    let lower = name.to_lowercase();
    let words: Vec<_> = lower.split(|letter: char| !letter.is_alphanumeric()).collect();
    let is_key = |pair: &[&str]| matches!(pair, ["access" | "api" | "private", "key"]);
    let is_named = declared.iter().any(|secret| secret == name)
        || words.last().is_some_and(|word| SECRET_WORDS.contains(word))
        || words.contains(&"secret")
        || words.windows(2).any(is_key);
    // A password may hold any character, so the last `@` counts.
    let user = value.split_once("://").and_then(|(_, rest)| Some(rest.rsplit_once('@')?.0));
    let has_password =
        user.is_some_and(|user| user.contains(':')) || value.to_lowercase().contains("password=");
    !value.starts_with(FROM_VARIABLE) && (is_named || has_password)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_declared_or_recognised() {
        for (name, value, is_secret) in [
            ("pin", "1234", true),
            ("pin", "env:PIN", false),
            ("DB_PASSWORD", "x", true),
            ("api-key", "x", true),
            ("endpoint", "redis://:hunter2@host:6379", true),
            ("database", "host=db password=hunter2", true),
            ("endpoint", "redis://host:6379/0", false),
            ("tokenizer", "bert", false),
            ("token_limit", "512", false),
            ("key", "user_id", false),
        ] {
            assert_eq!(reveals_secret(name, value, &["pin".into()]), is_secret, "{name}={value}");
        }
    }

    #[test]
    fn a_value_can_come_from_a_variable() {
        let resolved = resolve(&[("a", "env:CARGO_PKG_NAME"), ("b", "plain")]).unwrap();
        assert!(resolved.values().eq(["opweave", "plain"]));
        let error = resolve(&[("a", "env:OPWEAVE_UNSET")]).unwrap_err();
        assert!(error.message().contains("`a` names the environment variable `OPWEAVE_UNSET`"));
    }
}
