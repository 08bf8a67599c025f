//! The address of a model server.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use http::Uri;
use http::uri::Authority;

use super::values::as_text;

#[derive(Clone, Debug, PartialEq)]
pub struct UpstreamUrl {
    pub is_tls: bool,
    pub authority: Authority,
    pub port: u16,
}

impl UpstreamUrl {
    /// The host, without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host().parse::<IpAddr>().ok().map(|ip| ip.to_canonical())
    }

    pub fn is_localhost(&self) -> bool {
        self.host().eq_ignore_ascii_case("localhost")
    }

    pub fn is_loopback(&self) -> bool {
        // Dialling the unspecified address reaches this machine.
        let is_local = |ip: IpAddr| ip.is_loopback() || ip.is_unspecified();
        self.is_localhost() || self.ip().is_some_and(is_local)
    }

    /// Splits a URL into the server and its path. No error repeats the text, which may hold a key.
    pub fn with_path(text: &str) -> Result<(Self, String), String> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let is_tls = match &*scheme.to_ascii_lowercase() {
            "http" | "grpc" => false,
            "https" | "grpcs" => true,
            _ => return Err("the URL must start with http:// or https://".into()),
        };
        let invalid = || "this is not a server's URL; write one such as \"http://127.0.0.1:8000\"";
        let uri: Uri = format!("http://{rest}").parse().map_err(|_| invalid())?;
        let authority =
            uri.authority().filter(|found| !found.host().is_empty()).ok_or_else(invalid)?;
        if authority.as_str().contains('@') || uri.query().is_some() {
            return Err(
                "the URL must hold no credentials and no query; clients send their own".into()
            );
        }
        if authority.host().bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(invalid().into());
        }
        let usual_port = if is_tls { 443 } else { 80 };
        let port = match authority.port_u16() {
            Some(port) if port > 0 => port,
            None if authority.as_str() == authority.host() => usual_port,
            _ => return Err("the URL's port must be a number from 1 to 65535".into()),
        };
        let path = uri.path().trim_end_matches('/').to_owned();
        Ok((Self { is_tls, authority: authority.clone(), port }, path))
    }
}

impl FromStr for UpstreamUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match Self::with_path(text)? {
            // People paste the `base_url` of their client, which sends `/v1` itself.
            (url, path) if path.is_empty() || path == "/v1" => Ok(url),
            (url, _) => Err(format!(
                "the URL has a path, but requests keep their own; write \"{url}\" and put the path in the client's base URL"
            )),
        }
    }
}

impl fmt::Display for UpstreamUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}://{}", if self.is_tls { "https" } else { "http" }, self.authority)
    }
}

as_text!(UpstreamUrl);
