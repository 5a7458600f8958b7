//! The shell or cloud-init lines that install an agent, and enrol its host with a new token.

use std::net::IpAddr;

use leasehand_client::Client;
use leasehand_transport::parse_address;
use reqwest::Url;

use crate::console::Tone;
use crate::context::Context;
use crate::exit::Failure;

const SCRIPT: &str = include_str!("enrol.sh");
/// The line of the script that their values replace.
const VARIABLES: &str = "controllers='' token='' url='' kind='' sha256=''\n";
const MAX_URL_BYTES: usize = 4 << 10;

#[derive(clap::Args)]
#[group(id = "lines")]
#[command(next_help_heading = "Lines that enrol a host")]
pub struct Args {
    /// Print the lines that enrol a host, and not the bare token
    #[arg(long, value_name = "FORM", ignore_case = true)]
    print: Option<Form>,
    /// Have them install the agent from this .deb, .rpm or .tar.gz [default: it is installed already]
    #[arg(long, value_name = "URL", requires = "print", value_parser = package)]
    package: Option<Package>,
    /// The package's digest; an http:// URL needs it
    #[arg(long, value_name = "HEX", requires = "package", value_parser = digest)]
    sha256: Option<String>,
    /// The controllers or relays that the host dials [default: the addresses that the controllers advertise]
    #[arg(long, value_name = "ADDR,...", value_delimiter = ',', requires = "print", value_parser = parse_address)]
    dial: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Form {
    Shell,
    CloudInit,
}

#[derive(Clone)]
struct Package {
    url: Url,
    /// The end of its name.
    kind: &'static str,
}

/// All that the lines need but the token.
pub struct Recipe {
    form: Form,
    package: Option<Package>,
    sha256: Option<String>,
    addresses: Vec<String>,
}

impl Args {
    /// None if only the token is wanted. Call it first, so that a refusal leaves no token behind.
    pub async fn recipe(self, cx: &Context, client: &Client) -> Result<Option<Recipe>, Failure> {
        let Args { print: Some(form), package, sha256, dial: mut addresses } = self else { return Ok(None) };
        if package.as_ref().is_some_and(|package| package.url.scheme() == "http") && sha256.is_none() {
            return Err(Failure::invalid("anybody on the way could replace a package from http://; give its --sha256"));
        }
        if addresses.is_empty() {
            addresses.extend(client.status().await?.controllers.into_iter().map(|controller| controller.address));
            if addresses.iter().all(|address| is_loopback(address)) {
                let advice = "so only a host on their machine can reach them; name other addresses with --dial";
                cx.console.note(Tone::Warning, format_args!("warning: the controllers advertise loopback, {advice}"));
            }
        }
        Ok(Some(Recipe { form, package, sha256, addresses }))
    }
}

impl Recipe {
    pub fn lines(&self, token: &str) -> String {
        // JSON's lists and strings are TOML's too.
        let settings = format!("controller = {}", serde_json::json!(self.addresses));
        let variables = [
            ("controllers", settings.as_str()),
            ("token", token),
            ("url", self.package.as_ref().map_or("", |package| package.url.as_str())),
            ("kind", self.package.as_ref().map_or("", |package| package.kind)),
            ("sha256", self.sha256.as_deref().unwrap_or_default()),
        ];
        let variables = variables.map(|(name, value)| format!("{name}={}\n", crate::words::quoted(value))).concat();
        let script = SCRIPT.replace(VARIABLES, &variables);
        match self.form {
            Form::Shell => script,
            Form::CloudInit => {
                // cloud-init joins the entries of `runcmd` into one script, which the subshell keeps as it was.
                let indented = script.lines().filter(|line| !line.starts_with('#')).map(|line| format!("    {line}\n"));
                format!("#cloud-config\nruncmd:\n  - |\n{}", String::from_iter(indented))
            }
        }
    }
}

fn package(text: &str) -> Result<Package, String> {
    let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or("write a URL that starts with https:// or http://")?;
    if url.as_str().len() > MAX_URL_BYTES {
        return Err(format!("the URL may have {MAX_URL_BYTES} bytes"));
    }
    let kind = [".deb", ".rpm", ".tar.gz"].into_iter().find(|end| url.path().to_ascii_lowercase().ends_with(end));
    Ok(Package { kind: kind.ok_or("its path must end in .deb, .rpm or .tar.gz")?, url })
}

fn digest(text: &str) -> Result<String, &'static str> {
    let bytes = hex::decode(text.trim()).ok().filter(|bytes| bytes.len() == 32);
    bytes.map(hex::encode).ok_or("write the 64 hexadecimal digits that sha256sum prints")
}

fn is_loopback(address: &str) -> bool {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}
