//! The proto forms of issuers and logins.

use leasehand_types::records::{IssuerRecord, LoginRecord, MatchedClaims, SignInRecord};
use leasehand_types::{Identity, Issuer, IssuerStatus, LoginGrant};

use super::{Wire, WireError};
use crate::v1;

message!(sdk Issuer => v1::Issuer {
    name, description, url, client_id, ttl = ttl_ms, grants, name_claim, scopes, redirect_port, jwks, jwks_url, ca, proxy,
    from_config,
});
message!(sdk LoginGrant => v1::LoginGrant { claims, spec });
message!(sdk IssuerStatus => v1::IssuerStatus { issuer, link });
message!(sdk Identity => v1::Identity { user, expires_at = expires_at_ms });

message!(IssuerRecord => v1::IssuerRecord { issuer, since });
message!(MatchedClaims => v1::MatchedClaims { issuer, url, values });
message!(SignInRecord => v1::SignInRecord { claims, revoked_at, is_named_by_subject });
message!(LoginRecord => v1::LoginRecord {
    key, user, claims, seq, expires_at = expires_at_ms, has_ended, token, token_usable_until = token_usable_until_ms,
});

impl Wire<v1::ClaimPatterns> for Vec<String> {
    fn to_wire(self) -> v1::ClaimPatterns {
        v1::ClaimPatterns { patterns: self }
    }

    fn from_wire(wire: v1::ClaimPatterns) -> Result<Self, WireError> {
        Ok(wire.patterns)
    }
}
