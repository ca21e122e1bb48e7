//! Which proxy a request goes through, by curl's rules. ureq's own ignore the address's scheme, and
//! go direct where they cannot use a proxy.

use std::net::IpAddr;

use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

use crate::base::{Error, Result};

#[derive(Clone)]
pub(super) struct Proxies {
    /// Each with the name of its variable.
    http: Option<(&'static str, String)>,
    https: Option<(&'static str, String)>,
    exempt: String,
}

impl Proxies {
    pub(super) fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let get = |name: &'static str| {
            Some((name, variable(name).or_else(|| variable(&name.to_uppercase()))?))
        };
        let [http, https] =
            ["http_proxy", "https_proxy"].map(|it| get(it).or_else(|| get("all_proxy")));
        Self { http, https, exempt: get("no_proxy").unwrap_or_default().1.to_lowercase() }
    }

    pub(super) fn for_address(&self, address: &Uri) -> Result<Option<Proxy>> {
        let proxy = if address.scheme_str() == Some("https") { &self.https } else { &self.http };
        let host = address.host().unwrap_or_default().trim_matches(['[', ']', '.']).to_lowercase();
        let is_exempt = self.exempt.split([',', ' ']).any(|entry| covers(entry, &host));
        let Some((name, proxy)) = proxy.as_ref().filter(|_| !is_exempt) else { return Ok(None) };
        let is_web =
            |it: &Proxy| matches!(it.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
        // The message leaves the value out, since it may hold a password.
        Proxy::new(proxy).ok().filter(is_web).map(Some).ok_or_else(|| {
            Error::unsupported(format_args!(
                "{name} must name an HTTP proxy, since SOCKS is not supported; to go direct, \
                 add {host} to no_proxy"
            ))
        })
    }
}

/// Whether an entry of `no_proxy` is `*`, the host, a domain of it, or a network that it is in.
fn covers(entry: &str, host: &str) -> bool {
    let Ok(address) = host.parse::<IpAddr>() else {
        let domain = entry.trim_start_matches('*').trim_matches('.');
        let is_in = |rest: &str| !domain.is_empty() && (rest.is_empty() || rest.ends_with('.'));
        return entry == "*" || host.strip_suffix(domain).is_some_and(is_in);
    };
    let (network, bits) = entry.split_once('/').unwrap_or((entry, "128"));
    let common = match (address, network.trim_matches(['[', ']']).parse()) {
        (a, Ok(b)) if a == b => u32::MAX,
        (IpAddr::V4(a), Ok(IpAddr::V4(b))) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), Ok(IpAddr::V6(b))) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return entry == "*",
    };
    bits.parse().is_ok_and(|bits: u32| common >= bits)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::testing::assert_refused;

    fn choose(variables: &[(&str, &str)], address: &str) -> Result<Option<String>> {
        let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
        let proxy = Proxies::read(variable).for_address(&address.parse().unwrap())?;
        Ok(proxy.map(|proxy| proxy.host().into()))
    }

    #[test]
    fn the_scheme_and_no_proxy_choose() {
        let exempt = ("no_proxy", "localhost, 127.0.0.1,.inside.test 127.8.0.0/16");
        let variables = [("HTTPS_PROXY", "http://secure.test:1"), exempt];
        for (address, expected) in [
            ("https://hub.test", Some("secure.test")),
            ("http://mirror.test", None),
            ("https://127.0.0.1:8", None),
            ("https://127.8.3.4", None),
            ("https://127.9.0.1", Some("secure.test")),
            ("https://a.inside.test", None),
            ("https://notinside.test", Some("secure.test")),
        ] {
            assert_eq!(choose(&variables, address).unwrap().as_deref(), expected, "{address}");
        }
        let all = [("all_proxy", "all.test:1"), ("https_proxy", "secure.test:1")];
        assert_eq!(choose(&all, "http://hub.test").unwrap().unwrap(), "all.test");
        assert_eq!(choose(&all, "https://hub.test").unwrap().unwrap(), "secure.test");
    }

    #[test]
    fn socks_is_refused_unless_the_host_is_exempt() {
        let socks = ("all_proxy", "socks5://me:hunter2@127.0.0.1:1");
        assert_refused(choose(&[socks], "https://hub.test"), "all_proxy must name an HTTP proxy");
        assert_eq!(choose(&[socks, ("no_proxy", "*")], "https://hub.test").unwrap(), None);
    }
}
