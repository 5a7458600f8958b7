//! Reaches an S3 bucket, with credentials that were given and not searched for.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::prefix::PrefixStore;
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const RETRIES: usize = 2;
/// No retry starts later than this after the first try.
const RETRY_WINDOW: Duration = Duration::from_secs(5);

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
}

impl S3Settings {
    /// Reads the variables that the fields name.
    pub fn from_env() -> Self {
        let first = |names: &[&str]| {
            let values = names.iter().filter_map(|name| std::env::var(name).ok());
            values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
        };
        let use_role = first(&["LEASEHAND_S3_USE_ROLE"]).unwrap_or_default().to_ascii_lowercase();
        Self {
            endpoint: first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]),
            region: first(&["AWS_REGION", "AWS_DEFAULT_REGION"]),
            access_key_id: first(&["AWS_ACCESS_KEY_ID"]),
            secret_access_key: first(&["AWS_SECRET_ACCESS_KEY"]),
            session_token: first(&["AWS_SESSION_TOKEN"]),
            use_role: ["1", "true", "yes"].contains(&use_role.as_str()),
        }
    }

    pub(super) fn open(&self, location: &str) -> Result<Arc<dyn ObjectStore>, String> {
        let rest = location.split_once("://").map_or("", |(_, rest)| rest);
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty() || !bucket.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b)) {
            return Err("it names no valid bucket; write s3://BUCKET/PREFIX".into());
        }
        let prefix = super::folder(prefix).map_err(|_| "its prefix has an empty, dotted or overlong part")?;
        let mut builder = match (&self.access_key_id, &self.secret_access_key) {
            (Some(_), Some(_)) => AmazonS3Builder::new(),
            (None, None) if self.use_role => AmazonS3Builder::from_env(),
            _ => {
                return Err("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set LEASEHAND_S3_USE_ROLE=1 to \
                            use the role of this pod, task or instance"
                    .into());
            }
        };
        for (key, value) in [
            (AmazonS3ConfigKey::Endpoint, &self.endpoint),
            (AmazonS3ConfigKey::Region, &self.region),
            (AmazonS3ConfigKey::AccessKeyId, &self.access_key_id),
            (AmazonS3ConfigKey::SecretAccessKey, &self.secret_access_key),
            (AmazonS3ConfigKey::Token, &self.session_token),
        ] {
            if let Some(value) = value {
                builder = builder.with_config(key, value);
            }
        }
        let plain = self.is_plain_http()?;
        let client = ClientOptions::new()
            .with_connect_timeout(CONNECT_TIMEOUT)
            .with_timeout(REQUEST_TIMEOUT)
            .with_allow_http(plain)
            .with_no_system_certificates(plain && !self.use_role);
        let retry =
            RetryConfig { backoff: BackoffConfig::default(), max_retries: RETRIES, retry_timeout: RETRY_WINDOW };
        let bucket = builder.with_bucket_name(bucket).with_client_options(client).with_retry(retry).build();
        Ok(Arc::new(PrefixStore::new(bucket.map_err(|e| leasehand_transport::explain(&e))?, prefix)))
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
