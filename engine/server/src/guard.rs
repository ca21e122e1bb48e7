//! Who may call.

use std::net::IpAddr;

use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST, ORIGIN};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use subtle::ConstantTimeEq;

use crate::Access;
use crate::refusal::{Refusal, Result};

/// A probe of health tells nothing else, and needs no token.
pub(crate) fn check(access: &Access, request: &Parts, is_probe: bool) -> Result<()> {
    let forbid = |why| Err(Refusal::new(StatusCode::FORBIDDEN, why));
    // The server has no pages, so every origin is another one.
    if request.headers.contains_key(ORIGIN) {
        return forbid("a web page may not call this server; call it from your own back end");
    }
    match access {
        // A page can have its own name resolve to this machine, and then sends no origin.
        Access::Local if !names_loopback(request) => forbid(
            "this server answers only as localhost; behind a proxy, set OPWEAVE_TOKEN or pass --no-token",
        ),
        Access::Token(token) if !is_probe && !bears(request, token) => Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "send the server's token in the header `Authorization: Bearer TOKEN`",
        )),
        _ => Ok(()),
    }
}

fn names_loopback(request: &Parts) -> bool {
    let is_loopback = |authority: &Authority| {
        let host = authority.host().trim_matches(['[', ']']);
        let is_own = |address: IpAddr| address.is_loopback() || address.is_unspecified();
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_own)
    };
    let mut hosts = request.headers.get_all(HOST).iter();
    request.uri.authority().is_none_or(is_loopback)
        && hosts.all(|host| Authority::try_from(host.as_bytes()).is_ok_and(|it| is_loopback(&it)))
}

fn bears(request: &Parts, token: &str) -> bool {
    let given = request.headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.split_once(' '));
    given.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer")
            && given.trim().as_bytes().ct_eq(token.as_bytes()).into()
    })
}
