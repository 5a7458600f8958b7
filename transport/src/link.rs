//! The login link: one word that says where a cluster is, which CA to believe, and which issuer to sign in with.

use std::fmt;
use std::str::FromStr;

use leasehand_types::syntax::check_name;

use crate::parse_address;

const SCHEME: &str = "leasehand://";
const CA_DIGITS: usize = 64;

/// It is written `leasehand://ADDRESS,.../ISSUER/CA`, and is no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoginLink {
    /// The controllers' addresses.
    pub controllers: Vec<String>,
    /// The issuer's name.
    pub issuer: String,
    /// The SHA-256 of the CA's certificate in DER, in hex.
    pub ca: String,
}

/// Some text is not a login link. No message repeats the text, which may be a token that was pasted in its place.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this is not a login link: {0}; `leasehand issuer show NAME` gives one")]
pub struct LinkError(&'static str);

impl FromStr for LoginLink {
    type Err = LinkError;

    fn from_str(text: &str) -> Result<LoginLink, LinkError> {
        let text = text.trim_start_matches('\u{feff}').trim().trim_end_matches('/').to_ascii_lowercase();
        let rest = text.strip_prefix(SCHEME).ok_or(LinkError("it does not start with leasehand://"))?;
        let [addresses, issuer, ca] = Vec::from_iter(rest.split('/'))[..] else {
            return Err(LinkError("it is cut short, or has a part too many"));
        };
        if ca.len() != CA_DIGITS || !ca.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(LinkError("it does not end with 64 hexadecimal digits, so it may be cut short"));
        }
        check_name("issuer", issuer).map_err(|_| LinkError("its issuer is no name"))?;
        let controllers = addresses.split(',').map(parse_address).collect::<Result<_, _>>();
        let controllers = controllers.map_err(|_| LinkError("one of its addresses is not HOST:PORT"))?;
        Ok(LoginLink { controllers, issuer: issuer.to_owned(), ca: ca.to_owned() })
    }
}

impl fmt::Display for LoginLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}/{}/{}", self.controllers.join(","), self.issuer, self.ca)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_survives_being_pasted_and_no_shorter_part_of_it_is_one() {
        let controllers = vec!["a.example.com:7410".to_owned(), "[::1]:7".to_owned()];
        let link = LoginLink { controllers, issuer: "corp".into(), ca: crate::fingerprint(b"ca") };
        let text = link.to_string();
        assert_eq!(format!("\u{feff} {}/\r\n", text.to_uppercase()).parse(), Ok(link));
        assert!((0..text.len()).all(|length| text[..length].parse::<LoginLink>().is_err()));
    }
}
