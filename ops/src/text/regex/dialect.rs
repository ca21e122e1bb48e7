//! Rewrites a pattern of RE2 for `regex_syntax`, whose dialect gives some of it another meaning.

use std::fmt::Write;

/// In RE2 these classes hold only ASCII.
const CLASSES: [(char, &str); 3] = [('d', "0-9"), ('s', r"\t\n\f\r\x20"), ('w', "0-9A-Za-z_")];

pub(super) fn translate(pattern: &str) -> String {
    let (mut rest, mut out) = (pattern, String::new());
    while let Some(first) = take(&mut rest) {
        match first {
            '\\' if rest.starts_with('Q') => {
                let (quoted, after) = rest[1..].split_once(r"\E").unwrap_or((&rest[1..], ""));
                quoted.chars().for_each(|c| literal(c, &mut out));
                rest = after;
            }
            '\\' if rest.starts_with(['b', 'B']) => {
                _ = write!(out, r"(?-u:\{})", &rest[..1]);
                rest = &rest[1..];
            }
            '\\' => _ = escape(&mut rest, &mut out),
            '[' => class(&mut rest, &mut out),
            '{' if !starts_with_count(rest) => literal('{', &mut out),
            other => out.push(other),
        }
    }
    out
}

fn take(rest: &mut &str) -> Option<char> {
    let first = rest.chars().next()?;
    *rest = &rest[first.len_utf8()..];
    Some(first)
}

fn literal(c: char, out: &mut String) {
    _ = write!(out, r"\x{{{:x}}}", u32::from(c));
}

/// Whether what follows a brace is `n}`, `n,}` or `n,m}`. Any other brace stands for itself.
fn starts_with_count(rest: &str) -> bool {
    let after = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    let end = after
        .strip_prefix(',')
        .map_or(after, |most| most.trim_start_matches(|c: char| c.is_ascii_digit()));
    after.len() < rest.len() && end.starts_with('}')
}

/// Translates what follows a backslash, and tells whether it is one character.
fn escape(rest: &mut &str, out: &mut String) -> bool {
    let Some(letter) = take(rest) else {
        out.push('\\');
        return false;
    };
    if let Some((_, members)) =
        CLASSES.iter().find(|(name, _)| *name == letter.to_ascii_lowercase())
    {
        _ = write!(out, "[{}{members}]", if letter.is_ascii_uppercase() { "^" } else { "" });
        return false;
    }
    let is_octal = |c: char| c.is_digit(8);
    match letter {
        '0'..='7' if letter == '0' || rest.starts_with(is_octal) => {
            let digits = rest.chars().take(2).take_while(|&c| is_octal(c));
            let code = [letter].into_iter().chain(digits.clone()).filter_map(|c| c.to_digit(8));
            _ = write!(out, r"\x{{{:x}}}", code.fold(0, |code, digit| code * 8 + digit));
            *rest = &rest[digits.count()..];
        }
        'p' | 'P' | 'x' => {
            let end = match rest.strip_prefix('{') {
                Some(_) => rest.find('}').map_or(rest.len(), |at| at + 1),
                None => {
                    rest.chars().take(if letter == 'x' { 2 } else { 1 }).map(char::len_utf8).sum()
                }
            };
            _ = match (rest[..end].strip_prefix("{^"), letter) {
                (Some(name), 'p') => write!(out, r"\P{{{name}"),
                (Some(name), 'P') => write!(out, r"\p{{{name}"),
                _ => write!(out, r"\{letter}{}", &rest[..end]),
            };
            *rest = &rest[end..];
            return letter == 'x';
        }
        _ if letter.is_ascii_alphanumeric() => _ = write!(out, r"\{letter}"),
        _ => literal(letter, out),
    }
    true
}

/// Translates what follows an opening bracket. In RE2 classes neither nest nor have operators.
fn class(rest: &mut &str, out: &mut String) {
    out.push('[');
    if let Some(after) = rest.strip_prefix('^') {
        out.push('^');
        *rest = after;
    }
    let mut is_first = true;
    while !rest.is_empty() && (is_first || !rest.starts_with(']')) {
        is_first = false;
        let name = rest
            .strip_prefix("[:")
            .map(|name| name.trim_start_matches(|c: char| c == '^' || c.is_ascii_lowercase()));
        if let Some(after) = name.and_then(|end| end.strip_prefix(":]")) {
            out.push_str(&rest[..rest.len() - after.len()]);
            *rest = after;
        } else if member(rest, out) && rest.starts_with('-') && !rest.starts_with("-]") {
            out.push('-');
            *rest = &rest[1..];
            member(rest, out);
        }
    }
    out.extend(take(rest));
}

/// Translates one member of a class, and tells whether it is one character.
fn member(rest: &mut &str, out: &mut String) -> bool {
    match take(rest) {
        Some('\\') => escape(rest, out),
        other => other.inspect(|&c| literal(c, out)).is_some(),
    }
}
