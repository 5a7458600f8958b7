//! A provider's public keys, and the signatures that they make.

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, DecodingKey};
use leasehand_model::Refusal;
use leasehand_model::id_token::refused;
use serde_json::Value;

/// A token without a `kid` is tried against every key, so their number bounds what a stranger's token costs.
const MAX_KEYS: usize = 100;

/// The algorithms that are taken, each with the `kty` and `crv` of its keys. None has a shared secret: with one, a token
/// that is signed with the provider's public key as that secret would pass.
const ALGORITHMS: [(&str, Algorithm, &str, Option<&str>); 9] = [
    ("RS256", Algorithm::RS256, "RSA", None),
    ("RS384", Algorithm::RS384, "RSA", None),
    ("RS512", Algorithm::RS512, "RSA", None),
    ("PS256", Algorithm::PS256, "RSA", None),
    ("PS384", Algorithm::PS384, "RSA", None),
    ("PS512", Algorithm::PS512, "RSA", None),
    ("ES256", Algorithm::ES256, "EC", Some("P-256")),
    ("ES384", Algorithm::ES384, "EC", Some("P-384")),
    ("EdDSA", Algorithm::EdDSA, "OKP", Some("Ed25519")),
];

pub struct KeySet(Vec<Key>);

struct Key {
    id: Option<String>,
    algorithms: Vec<Algorithm>,
    key: DecodingKey,
}

/// A token whose form is right, and whose signature is yet to be checked.
pub struct Signed<'a> {
    /// Its header and claims, as they were signed.
    pub message: &'a str,
    /// Its claims, still encoded.
    pub payload: &'a str,
    signature: &'a str,
    algorithm: Algorithm,
    key_id: Option<String>,
}

impl KeySet {
    /// A set may also have keys for encryption, or of kinds that are not taken. Those are passed over.
    pub fn parse(jwks: &[u8]) -> Result<KeySet, String> {
        let set: Value = serde_json::from_slice(jwks).map_err(|error| format!("it is not JSON: {error}"))?;
        let keys = Vec::from_iter(set["keys"].as_array().into_iter().flatten().filter_map(Key::parse));
        match keys.len() {
            0 => Err("it has no public key for RSA, P-256, P-384 or Ed25519 signatures".into()),
            1..=MAX_KEYS => Ok(KeySet(keys)),
            count => Err(format!("it has {count} keys, and the limit is {MAX_KEYS}")),
        }
    }

    pub fn have_signed(&self, token: &Signed) -> bool {
        let could_have = |key: &&Key| {
            key.algorithms.contains(&token.algorithm)
                && (token.key_id.is_none() || key.id.is_none() || key.id == token.key_id)
        };
        self.0.iter().filter(could_have).any(|Key { key, .. }| {
            jsonwebtoken::crypto::verify(token.signature, token.message.as_bytes(), key, token.algorithm)
                .unwrap_or(false)
        })
    }
}

impl Key {
    fn parse(json: &Value) -> Option<Key> {
        let is_for = |field: &str, wanted: &str| json.get(field).is_none_or(|given| given == wanted);
        let fitting = ALGORITHMS.iter().filter(|(name, _, kind, curve)| {
            json["kty"] == *kind && json["crv"].as_str() == *curve && is_for("alg", name) && is_for("use", "sig")
        });
        let algorithms =
            Some(Vec::from_iter(fitting.map(|(_, algorithm, ..)| *algorithm))).filter(|it| !it.is_empty())?;
        let key = DecodingKey::from_jwk(&serde_json::from_value::<Jwk>(json.clone()).ok()?).ok()?;
        Some(Key { id: json["kid"].as_str().map(str::to_owned), algorithms, key })
    }
}

impl<'a> Signed<'a> {
    pub fn parse(token: &'a str) -> Result<Signed<'a>, Refusal> {
        let malformed = || refused("is not a signed JSON Web Token, which has three parts with dots between them");
        let (message, signature) = token.rsplit_once('.').ok_or_else(malformed)?;
        let (header, payload) =
            message.split_once('.').filter(|(_, rest)| !rest.contains('.')).ok_or_else(malformed)?;
        let header = super::json_part(header).ok_or_else(malformed)?;
        let name = header["alg"].as_str().unwrap_or("none");
        if signature.is_empty() || name.eq_ignore_ascii_case("none") {
            return Err(refused("is unsigned"));
        } else if header.get("crit").is_some() {
            return Err(refused("has a critical header that the cluster does not know"));
        }
        let unknown =
            || refused(format_args!("is signed with {:?}, and not with RSA, ECDSA or EdDSA", format!("{name:.20}")));
        let (_, algorithm, ..) = ALGORITHMS.into_iter().find(|(known, ..)| *known == name).ok_or_else(unknown)?;
        Ok(Signed { message, payload, signature, algorithm, key_id: header["kid"].as_str().map(str::to_owned) })
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::rand::SystemRandom;
    use aws_lc_rs::rsa::KeySize;
    use aws_lc_rs::signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaEncoding, RsaKeyPair};
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
    use serde_json::json;

    use super::*;

    fn encode(bytes: impl AsRef<[u8]>) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }

    fn assert_verifies(algorithm: &str, key: Value, sign: impl Fn(&[u8]) -> Vec<u8>) {
        let keys = KeySet::parse(json!({"keys": [key]}).to_string().as_bytes()).unwrap();
        let header = encode(json!({"alg": algorithm}).to_string());
        let signature = encode(sign(format!("{header}.{}", encode("signed")).as_bytes()));
        let is_taken =
            |claims| keys.have_signed(&Signed::parse(&format!("{header}.{}.{signature}", encode(claims))).unwrap());
        assert_eq!((algorithm, is_taken("signed"), is_taken("altered")), (algorithm, true, false));
    }

    #[test]
    fn each_algorithm_takes_what_was_signed_and_nothing_else() {
        let (random, rsa) = (SystemRandom::new(), RsaKeyPair::generate(KeySize::Rsa2048).unwrap());
        // The modulus has a fixed place in the DER of a key of this size.
        let key = json!({"kty": "RSA", "n": encode(&rsa.public_key().as_ref()[9..265]), "e": "AQAB"});
        let paddings: [(_, &'static dyn RsaEncoding); _] = [
            ("RS256", &signature::RSA_PKCS1_SHA256),
            ("RS384", &signature::RSA_PKCS1_SHA384),
            ("RS512", &signature::RSA_PKCS1_SHA512),
            ("PS256", &signature::RSA_PSS_SHA256),
            ("PS384", &signature::RSA_PSS_SHA384),
            ("PS512", &signature::RSA_PSS_SHA512),
        ];
        for (algorithm, padding) in paddings {
            assert_verifies(algorithm, key.clone(), |message| {
                let mut signature = vec![0; rsa.public_modulus_len()];
                rsa.sign(padding, &random, message, &mut signature).map(|()| signature).unwrap()
            });
        }
        for (algorithm, curve, kind) in [
            ("ES256", "P-256", &signature::ECDSA_P256_SHA256_FIXED_SIGNING),
            ("ES384", "P-384", &signature::ECDSA_P384_SHA384_FIXED_SIGNING),
        ] {
            let pair = EcdsaKeyPair::generate(kind).unwrap();
            let point = &pair.public_key().as_ref()[1..];
            let (x, y) = point.split_at(point.len() / 2);
            let key = json!({"kty": "EC", "crv": curve, "x": encode(x), "y": encode(y)});
            assert_verifies(algorithm, key, |message| pair.sign(&random, message).unwrap().as_ref().into());
        }
        let pair = Ed25519KeyPair::generate().unwrap();
        let key = json!({"kty": "OKP", "crv": "Ed25519", "x": encode(pair.public_key())});
        assert_verifies("EdDSA", key, |message| pair.sign(message).as_ref().into());
    }
}
