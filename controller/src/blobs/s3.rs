//! Reaches an S3 bucket, with credentials that were given and not searched for.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::prefix::PrefixStore;
use object_store::{BackoffConfig, ClientConfigKey, ClientOptions, ObjectStore, RetryConfig};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const RETRIES: usize = 2;
/// No retry starts later than this after the first try.
const RETRY_WINDOW: Duration = Duration::from_secs(5);

const ENDPOINT: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
const REGION: [&str; 2] = ["AWS_REGION", "AWS_DEFAULT_REGION"];
const ENCRYPTION: &str = "AWS_SERVER_SIDE_ENCRYPTION";

/// How to reach S3, or a server that speaks its protocol.
#[derive(Clone, Default)]
pub struct S3Settings {
    /// `AWS_ENDPOINT_URL_S3`, `AWS_ENDPOINT_URL` or `AWS_ENDPOINT`; AWS itself by default.
    pub endpoint: Option<String>,
    /// `AWS_REGION` or `AWS_DEFAULT_REGION`; `us-east-1` by default.
    pub region: Option<String>,
    /// `AWS_ACCESS_KEY_ID`.
    pub access_key_id: Option<String>,
    /// `AWS_SECRET_ACCESS_KEY`.
    pub secret_access_key: Option<String>,
    /// `AWS_SESSION_TOKEN`.
    pub session_token: Option<String>,
    /// `LEASEHAND_S3_USE_ROLE=1`: without keys, use the role of this pod, task or instance. Only this lets the
    /// controller contact a metadata address.
    pub use_role: bool,
    /// Every other variable that begins with `AWS_`, by its name. These are object_store's settings, such as
    /// encryption, addressing and time-outs.
    pub options: BTreeMap<String, String>,
}

impl S3Settings {
    /// Reads the variables that the fields name.
    pub fn from_env() -> Self {
        let text = |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
        Self::from_variables(std::env::vars_os().filter_map(text))
    }

    /// The same, from these variables. One that is empty counts as unset.
    pub fn from_variables(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let trimmed = variables.into_iter().map(|(name, value)| (name, value.trim().to_owned()));
        let mut rest: BTreeMap<_, _> = trimmed.filter(|(_, value)| !value.is_empty()).collect();
        let mut take = |names: &[&str]| names.iter().fold(None, |first, name| first.or(rest.remove(*name)));
        let use_role = take(&["LEASEHAND_S3_USE_ROLE"]).unwrap_or_default().to_ascii_lowercase();
        Self {
            endpoint: take(&ENDPOINT),
            region: take(&REGION),
            access_key_id: take(&["AWS_ACCESS_KEY_ID"]),
            secret_access_key: take(&["AWS_SECRET_ACCESS_KEY"]),
            session_token: take(&["AWS_SESSION_TOKEN"]),
            use_role: ["1", "true", "yes"].contains(&use_role.as_str()),
            options: rest.into_iter().filter(|(name, _)| name.starts_with("AWS_")).collect(),
        }
    }

    pub(super) fn open(&self, location: &str) -> Result<Arc<dyn ObjectStore>, String> {
        let rest = location.split_once("://").map_or("", |(_, rest)| rest);
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty() || !bucket.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b)) {
            return Err("it names no valid bucket; write s3://BUCKET/PREFIX".into());
        }
        let prefix = super::folder(prefix).map_err(|_| "its prefix has an empty, dotted or overlong part")?;
        match (&self.access_key_id, &self.secret_access_key) {
            // Given both keys, object_store looks for no other credentials, whatever the options say.
            (Some(_), Some(_)) => {}
            (None, None) if self.use_role => {}
            _ => {
                return Err("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set LEASEHAND_S3_USE_ROLE=1 to \
                            use the role of this pod, task or instance"
                    .into());
            }
        }
        let store = self.build(bucket).map_err(|error| self.blame(bucket, error))?;
        self.warnings(bucket).iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Arc::new(PrefixStore::new(store, prefix)))
    }

    /// This contacts nobody.
    fn build(&self, bucket: &str) -> Result<AmazonS3, String> {
        let plain = self.is_plain_http()?;
        let client = ClientOptions::new()
            .with_connect_timeout(CONNECT_TIMEOUT)
            .with_timeout(REQUEST_TIMEOUT)
            .with_allow_http(plain)
            .with_no_system_certificates(plain && !self.use_role);
        let retry =
            RetryConfig { backoff: BackoffConfig::default(), max_retries: RETRIES, retry_timeout: RETRY_WINDOW };
        // The client's options are set as a whole, so they come before the variables that change single ones.
        let mut builder = AmazonS3Builder::new().with_bucket_name(bucket).with_client_options(client).with_retry(retry);
        let fields = [
            (Some(AmazonS3ConfigKey::Endpoint), self.endpoint.as_ref()),
            (Some(AmazonS3ConfigKey::Region), self.region.as_ref()),
            (Some(AmazonS3ConfigKey::AccessKeyId), self.access_key_id.as_ref()),
            (Some(AmazonS3ConfigKey::SecretAccessKey), self.secret_access_key.as_ref()),
            (Some(AmazonS3ConfigKey::Token), self.session_token.as_ref()),
        ];
        let options = self.options.iter().map(|(name, value)| (self.option_key(name), Some(value)));
        for (key, value) in options.chain(fields).filter_map(|(key, value)| key.zip(value)) {
            builder = builder.with_config(key, value);
        }
        builder.build().map_err(|error| leasehand_transport::explain(&error))
    }

    /// The setting that a variable stands for, unless it has no effect here.
    fn option_key(&self, name: &str) -> Option<AmazonS3ConfigKey> {
        use AmazonS3ConfigKey::{Bucket, Client, ConditionalPut, Encryption, Token};
        match name.to_ascii_lowercase().parse().ok()? {
            // The location names the bucket, the endpoint's scheme allows plain HTTP, and the token has its field.
            Bucket | Client(ClientConfigKey::AllowHttp) | Token => None,
            // Controllers that start together rely on a conditional write to agree on one marker.
            ConditionalPut => None,
            Encryption(_) if !self.options.contains_key(ENCRYPTION) => None,
            key => Some(key),
        }
    }

    /// object_store's errors show a bad value, but not whose it is. The variables at fault are those without which the
    /// error goes away or changes.
    fn blame(&self, bucket: &str, error: String) -> String {
        let matters = |name: &&str| {
            let mut without = self.clone();
            without.options.remove(*name);
            without.build(bucket).err().as_ref() != Some(&error)
        };
        let names: Vec<_> = self.options.keys().map(String::as_str).filter(matters).collect();
        if names.is_empty() { error } else { format!("{error}; check {}", names.join(" and ")) }
    }

    /// Settings that are valid, but probably do not do what was meant.
    fn warnings(&self, bucket: &str) -> Vec<String> {
        let mut warnings = Vec::new();
        let ignored: Vec<_> = self.options.keys().filter(|name| self.option_key(name).is_none()).cloned().collect();
        if !ignored.is_empty() {
            let keys_alone = ignored.iter().any(|name| name.starts_with("AWS_SSE_"));
            let hint = if keys_alone { format!("; encryption needs {ENCRYPTION}") } else { String::new() };
            warnings.push(format!("these variables have no effect on the blob store: {}{hint}", ignored.join(", ")));
        }
        if self.is_on("AWS_ALLOW_INVALID_CERTIFICATES") {
            warnings.push("AWS_ALLOW_INVALID_CERTIFICATES lets anybody on the network pose as the blob store".into());
        }
        if self.is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
            && self.endpoint.as_ref().is_some_and(|url| !url.contains(bucket))
        {
            warnings.push(format!(
                "with AWS_VIRTUAL_HOSTED_STYLE_REQUEST the endpoint must be the bucket's own, as in \
                 https://{bucket}.s3.example.com"
            ));
        }
        warnings
    }

    fn is_on(&self, option: &str) -> bool {
        let words = ["1", "true", "on", "yes", "y"];
        self.options.get(option).is_some_and(|value| words.contains(&value.to_ascii_lowercase().as_str()))
    }

    fn is_plain_http(&self) -> Result<bool, String> {
        let Some(endpoint) = &self.endpoint else { return Ok(false) };
        match endpoint.parse::<http::Uri>().ok().as_ref().and_then(http::Uri::scheme_str) {
            Some("http") => Ok(true),
            Some("https") => Ok(false),
            _ => Err(format!("the S3 endpoint {endpoint:?} is not an http:// or https:// URL")),
        }
    }
}

impl fmt::Debug for S3Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("S3Settings")
            .field("endpoint", &self.endpoint)
            .field("region", &self.region)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No test here makes a request.
    fn settings(more: &[(&str, &str)]) -> S3Settings {
        let usual =
            [("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b"), ("AWS_ENDPOINT", "http://127.0.0.1:9")];
        S3Settings::from_variables(usual.iter().chain(more).map(|&(name, value)| (name.into(), value.into())))
    }

    #[test]
    fn a_bad_value_is_refused_by_its_variables_name() {
        for name in ["AWS_DISABLE_BULK_DELETE", "AWS_TIMEOUT", "AWS_CHECKSUM_ALGORITHM", ENCRYPTION] {
            let error = settings(&[(name, "perhaps"), ("AWS_UNSIGNED_PAYLOAD", "true")]).open("s3://b").unwrap_err();
            assert!(error.ends_with(&format!("; check {name}")), "{error}");
        }
    }

    #[test]
    fn a_variable_that_has_no_effect_or_a_doubtful_one_is_named() {
        let warnings = |more: &[(&str, &str)]| settings(more).warnings("blobs").join("\n");
        let key = ("AWS_SSE_KMS_KEY_ID", "k");
        assert_eq!(
            warnings(&[key, (ENCRYPTION, "aws:kms"), ("AWS_PROFILE", " "), ("AWS_ENDPOINT_URL", "http://a")]),
            ""
        );
        assert!(warnings(&[key]).ends_with("AWS_SSE_KMS_KEY_ID; encryption needs AWS_SERVER_SIDE_ENCRYPTION"));
        assert!(warnings(&[("AWS_BUCKET", "x"), ("AWS_ENCRYPT", "1")]).ends_with(": AWS_BUCKET, AWS_ENCRYPT"));
        assert!(warnings(&[("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "True")]).contains("https://blobs.s3."));
        assert!(warnings(&[("AWS_ALLOW_INVALID_CERTIFICATES", "1")]).contains("pose as"));
    }
}
