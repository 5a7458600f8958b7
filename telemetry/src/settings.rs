//! Reads the variables that say whether, where and how often spans are sent.
//!
//! The OpenTelemetry crates read the rest themselves: the headers, the resource and the sampler.

use std::path::PathBuf;
use std::time::Duration;

use leasehand_model::syntax::parse_duration;

/// Room for the spans of a run on 10,000 hosts that all end at once.
const DEFAULT_QUEUE: usize = 16_384;
const MAX_QUEUE: usize = 1 << 20;
const DEFAULT_FLUSH: Duration = Duration::from_millis(100);
const SAMPLERS: [&str; 3] = ["always_on", "always_off", "traceidratio"];

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The whole URL.
    pub endpoint: String,
    pub grpc: bool,
    /// The CA to trust in place of the system's.
    pub ca: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// Of one export.
    pub timeout: Duration,
    /// How long a span waits for others to share its batch.
    pub delay: Duration,
    pub batch: usize,
    pub queue: usize,
    /// How long an exit waits for the collector.
    pub flush: Duration,
}

impl Settings {
    /// None if tracing is not asked for.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Settings>, String> {
        let get = |name: &str| variable(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        let otlp = |key: &str| {
            let names = [format!("OTEL_EXPORTER_OTLP_TRACES_{key}"), format!("OTEL_EXPORTER_OTLP_{key}")];
            names.into_iter().find_map(|name| get(&name).map(|text| (name, text)))
        };
        let Some((source, url)) = otlp("ENDPOINT") else { return Ok(None) };
        let exporters = get("OTEL_TRACES_EXPORTER").unwrap_or_else(|| "otlp".into()).to_ascii_lowercase();
        if exporters == "none" || get("OTEL_SDK_DISABLED").is_some_and(|text| text.eq_ignore_ascii_case("true")) {
            return Ok(None);
        }
        if !exporters.split(',').any(|exporter| exporter.trim() == "otlp") {
            return Err(format!("OTEL_TRACES_EXPORTER is {exporters:?}, and must be otlp or none"));
        }
        let grpc = match otlp("PROTOCOL") {
            Some((_, text)) if text.eq_ignore_ascii_case("grpc") => true,
            Some((name, text)) if !text.eq_ignore_ascii_case("http/protobuf") => {
                return Err(format!("{name} is {text:?}, and must be http/protobuf or grpc"));
            }
            _ => false,
        };
        // The message leaves the value out, as a URL may hold a token.
        let is_url = |uri: http::Uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some();
        if !url.parse().is_ok_and(is_url) {
            return Err(format!("{source} must be a URL, such as http://collector:{}", if grpc { 4317 } else { 4318 }));
        }
        if let Some((name, _)) = otlp("COMPRESSION").filter(|(_, text)| !text.eq_ignore_ascii_case("none")) {
            return Err(format!("spans cannot be compressed; unset {name}, or set it to none"));
        }
        check_sampler(get("OTEL_TRACES_SAMPLER").and(variable("OTEL_TRACES_SAMPLER")), &variable)?;
        let identity = match (otlp("CLIENT_CERTIFICATE"), otlp("CLIENT_KEY")) {
            (Some((_, certificate)), Some((_, key))) => Some((certificate.into(), key.into())),
            (None, None) => None,
            _ => return Err("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and its _CLIENT_KEY go together; set both".into()),
        };
        let number = |set: Option<(String, String)>, default: usize, most: usize| match set {
            None => Ok(default),
            Some((name, text)) => (text.parse::<usize>().ok().filter(|number| (1..=most).contains(number)))
                .ok_or_else(|| format!("{name} is {text:?}, and must be a whole number from 1 to {most}")),
        };
        let batching = |key: &str| Some(format!("OTEL_BSP_{key}")).and_then(|name| get(&name).map(|text| (name, text)));
        let millis = |set, default| number(set, default, 3_600_000).map(|count| Duration::from_millis(count as u64));
        let flush = get("LEASEHAND_TRACE_FLUSH").map(|text| parse_duration(&text)).transpose();
        let is_whole = grpc || source.contains("TRACES");
        Ok(Some(Settings {
            endpoint: if is_whole { url } else { format!("{}/v1/traces", url.trim_end_matches('/')) },
            grpc,
            ca: otlp("CERTIFICATE").map(|(_, file)| file.into()),
            identity,
            timeout: millis(otlp("TIMEOUT"), 10_000)?,
            delay: millis(batching("SCHEDULE_DELAY"), 1_000)?,
            batch: number(batching("MAX_EXPORT_BATCH_SIZE"), 512, MAX_QUEUE)?,
            queue: number(batching("MAX_QUEUE_SIZE"), DEFAULT_QUEUE, MAX_QUEUE)?,
            flush: flush.map_err(|error| format!("LEASEHAND_TRACE_FLUSH: {error}"))?.unwrap_or(DEFAULT_FLUSH),
        }))
    }
}

/// The SDK would silently sample everything instead.
fn check_sampler(sampler: Option<String>, variable: impl Fn(&str) -> Option<String>) -> Result<(), String> {
    let Some(sampler) = sampler else { return Ok(()) };
    let base = sampler.strip_prefix("parentbased_").unwrap_or(&sampler);
    if !SAMPLERS.contains(&base) {
        let known = SAMPLERS.join(", ");
        return Err(format!(
            "OTEL_TRACES_SAMPLER is {sampler:?}, and must be one of {known}, alone or after parentbased_"
        ));
    }
    let is_ratio = |text: &String| text.parse::<f64>().is_ok_and(|ratio| (0.0..=1.0).contains(&ratio));
    match variable("OTEL_TRACES_SAMPLER_ARG").filter(|text| base == "traceidratio" && !is_ratio(text)) {
        Some(text) => Err(format!("OTEL_TRACES_SAMPLER_ARG is {text:?}, and must be a number from 0 to 1")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDPOINT: (&str, &str) = ("OTEL_EXPORTER_OTLP_ENDPOINT", " http://c:4318/\r");

    fn read(set: &[(&str, &str)]) -> Result<Option<Settings>, String> {
        Settings::read(|name| set.iter().rev().find(|(known, _)| *known == name).map(|(_, text)| text.to_string()))
    }

    #[test]
    fn tracing_is_off_without_an_endpoint_or_when_switched_off() {
        assert_eq!(read(&[("OTEL_TRACES_EXPORTER", "otlp"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "nonsense")]), Ok(None));
        for off in [(ENDPOINT.0, " "), ("OTEL_SDK_DISABLED", "TRUE"), ("OTEL_TRACES_EXPORTER", "None")] {
            assert_eq!(read(&[ENDPOINT, off]), Ok(None));
        }
    }

    #[test]
    fn only_the_general_endpoint_for_http_gets_a_path() {
        let endpoint = |other| read(&[ENDPOINT, other]).unwrap().unwrap().endpoint;
        assert_eq!(endpoint(("OTEL_SDK_DISABLED", "false")), "http://c:4318/v1/traces");
        assert_eq!(endpoint(("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "gRPC")), "http://c:4318/");
        assert_eq!(endpoint(("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "https://d/in")), "https://d/in");
    }

    #[test]
    fn a_mistake_names_its_variable() {
        for mistake in [
            (ENDPOINT.0, "collector:4318"),
            ("OTEL_TRACES_EXPORTER", "zipkin"),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
            ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
            ("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", "cert.pem"),
            ("OTEL_EXPORTER_OTLP_TIMEOUT", "5s"),
            ("OTEL_BSP_MAX_QUEUE_SIZE", "0"),
            ("OTEL_TRACES_SAMPLER", "xray"),
            ("OTEL_TRACES_SAMPLER_ARG", "10%"),
            ("LEASEHAND_TRACE_FLUSH", "soon"),
        ] {
            let problem = read(&[ENDPOINT, ("OTEL_TRACES_SAMPLER", "parentbased_traceidratio"), mistake]).unwrap_err();
            assert!(problem.contains(mistake.0), "{problem}");
        }
    }
}
