//! A token that proves nothing, or earns nothing, is refused with its cause, and the refusal is on record.

use std::fs;

use leasehand_tests::harness::{Cluster, wait_for};
use serde_json::json;

use super::Company;
use super::provider::{Signer, URL, encode, now};
use crate::config::Prints;

#[tokio::test]
async fn each_kind_of_bad_token_is_refused_and_audited() {
    let company = Company::new(Cluster::start(0).await).await;
    let (signer, plain) = (&company.signer, json!({}));
    let used = signer.token(&plain);
    company.trade(&used, "first").await.exits(0);
    let signature = used.rsplit('.').next().unwrap();
    let bad = [
        (Signer::new(URL, "first").token(&plain), "is not signed by any key"),
        (format!("{}.{signature}", signer.message("ES256", &json!({"sub": "bob"}))), "is not signed by any key"),
        (signer.token(&json!({"iss": "https://other.invalid"})), "has the issuer"),
        (signer.token(&json!({"aud": "other"})), "has the audience"),
        (signer.token(&json!({"iat": now() - 700, "exp": now() - 100})), "expired at"),
        (signer.token(&json!({"nbf": now() + 3000})), "is not valid before"),
        (signer.token(&json!({"nonce": leasehand_model::id_token::nonce("theirs")})), "nonce"),
        (used.clone(), "has been used already"),
        (format!("{}.", signer.message("none", &plain)), "is unsigned"),
        (format!("{}.{}", signer.message("HS256", &plain), encode([0; 32])), "is signed with \"HS256\""),
        (signer.token(&json!({"padding": "x".repeat(100_000)})), "is larger than the limit"),
        ("no token".to_owned(), "is not a signed JSON Web Token"),
    ];
    for (earlier, (token, cause)) in bad.iter().enumerate() {
        company.trade(token, "refused").await.exits(4).says(cause);
        let entry =
            wait_for("a denial on record", async || company.audit("denied").await.into_iter().nth(earlier)).await;
        let detail = entry["detail"].as_str().unwrap();
        assert!(detail.starts_with("Logins/LogIn") && detail.contains(cause), "{entry}");
        assert!(entry["address"].is_string() && !entry.to_string().contains(token), "{entry}");
    }
    assert_eq!(company.audit("denied").await.len(), bad.len());
    assert!(!fs::exists(company.cluster.sandbox.work("refused/cert.pem")).unwrap());
    assert_eq!(company.admin("user list --json").await.exits(0).json().as_array().unwrap().len(), 2);
    assert!(!company.cluster.controllers[0].process().stderr().contains(signature));
}

#[tokio::test]
async fn a_token_just_within_the_limit_is_taken() {
    let company = Company::new(Cluster::start(0).await).await;
    let token = company.signer.token(&json!({"padding": "x".repeat(18_100)}));
    assert!((24_000..=leasehand_model::limits::MAX_ID_TOKEN_BYTES).contains(&token.len()), "{}", token.len());
    company.trade(&token, "ann").await.exits(0);
}

#[tokio::test]
async fn somebody_whom_no_grant_matches_is_told_why_and_gets_no_record() {
    let company = Company::new(Cluster::start(0).await).await;
    let refused = company.log_in("sam", "sales", "sam").await.exits(4);
    refused.says("no grant of issuer corp matches \"sam\"").says("`groups` sales");
    company.admin("audit --denied").await.exits(0).prints("no grant of issuer corp");
    assert!(!company.admin("user list").await.exits(0).stdout.contains("sam"));
}

#[tokio::test]
async fn a_login_does_not_replace_a_profile_that_has_a_lasting_key_or_spend_its_token_on_it() {
    let company = Company::new(Cluster::start(0).await).await;
    company.admin("user add vic --role viewer --out vic").await.exits(0);
    let token = company.signer.token_of("ann", "sre");
    company.trade(&token, "vic").await.exits(2).says("would destroy");
    company.by("vic", "logout").await.exits(2).says("is no login");
    company.by("vic", "whoami").await.exits(0).prints("vic");
    company.trade(&token, "ann").await.exits(0);
}
