//! Generates tonic code from protos without protoc.
//!
//! This crate takes the name of `tonic-prost-build` through `[patch]`, so that etcd-client's build
//! script uses it too. It offers only the calls that etcd-client and `leasehand-proto` make.

use std::io;
use std::path::Path;

use tonic_build::{CodeGenBuilder, manual};

/// Starts with clients and servers both generated.
pub fn configure() -> Builder {
    Builder { server: true, codec: "tonic_prost::ProstCodec", config: prost_build::Config::new() }
}

/// What to generate.
pub struct Builder {
    server: bool,
    codec: &'static str,
    config: prost_build::Config,
}

impl Builder {
    /// Whether to generate server traits.
    pub fn build_server(mut self, server: bool) -> Self {
        self.server = server;
        self
    }

    /// Names the type that encodes and decodes messages.
    pub fn codec_path(mut self, path: &'static str) -> Self {
        self.codec = path;
        self
    }

    /// Uses `Bytes` for the `bytes` fields under a proto path.
    pub fn bytes(mut self, path: &str) -> Self {
        self.config.bytes([path]);
        self
    }

    /// Uses `BTreeMap` for the maps under a proto path, which makes their encoding repeatable.
    pub fn btree_map(mut self, path: &str) -> Self {
        self.config.btree_map([path]);
        self
    }

    /// Leaves `Debug` for these messages to be written by hand.
    pub fn skip_debug<'a>(mut self, paths: impl IntoIterator<Item = &'a str>) -> Self {
        self.config.skip_debug(paths);
        self
    }

    /// Parses the protos and writes Rust to `OUT_DIR`.
    pub fn compile_protos<P: AsRef<Path>>(self, protos: &[P], includes: &[P]) -> io::Result<()> {
        let files = protox::compile(protos, includes).map_err(|e| io::Error::other(format!("{e:?}")))?;
        self.compile_fds(files)
    }

    /// Writes Rust for parsed protos to `OUT_DIR`.
    pub fn compile_fds(mut self, files: prost_types::FileDescriptorSet) -> io::Result<()> {
        self.config.service_generator(Box::new(Services { server: self.server, codec: self.codec }));
        self.config.compile_fds(files)
    }
}

struct Services {
    server: bool,
    codec: &'static str,
}

impl prost_build::ServiceGenerator for Services {
    fn generate(&mut self, service: prost_build::Service, out: &mut String) {
        let methods = service.methods.iter().map(|rpc| method(rpc, self.codec)).collect();
        let described = Described { methods, service };
        let generator = CodeGenBuilder::new();
        out.push_str(&generator.generate_client(&described, "").to_string());
        if self.server {
            out.push_str(&generator.generate_server(&described, "").to_string());
        }
    }
}

/// tonic's own `manual::Service` has one name, but `KV` in a proto is `Kv` in Rust.
struct Described {
    service: prost_build::Service,
    methods: Vec<manual::Method>,
}

impl tonic_build::Service for Described {
    type Comment = String;
    type Method = manual::Method;

    fn name(&self) -> &str {
        &self.service.name
    }

    fn package(&self) -> &str {
        &self.service.package
    }

    fn identifier(&self) -> &str {
        &self.service.proto_name
    }

    fn methods(&self) -> &[manual::Method] {
        &self.methods
    }

    fn comment(&self) -> &[String] {
        &[]
    }
}

fn method(rpc: &prost_build::Method, codec: &str) -> manual::Method {
    let mut method = manual::Method::builder()
        .name(&rpc.name)
        .route_name(&rpc.proto_name)
        .input_type(format!("super::{}", rpc.input_type))
        .output_type(format!("super::{}", rpc.output_type))
        .codec_path(codec);
    if rpc.client_streaming {
        method = method.client_streaming();
    }
    if rpc.server_streaming {
        method = method.server_streaming();
    }
    method.build()
}
