//! Generates the gRPC code from the protos. They are parsed in Rust, so a program that uses the SDK needs no protoc.

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=leasehand");
    let mut protos: Vec<_> =
        std::fs::read_dir("leasehand/v1")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>()?;
    protos.sort();
    let files = protox::compile(protos, ["."]).map_err(|error| format!("{error:?}"))?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), files.encode_to_vec())?;
    tonic_prost_build::configure()
        .codec_path("crate::codec::Codec")
        .bytes(".")
        .btree_map(".")
        .skip_debug([".leasehand.v1.Delivery", ".leasehand.v1.SetSecretRequest"])
        .compile_fds(files)?;
    Ok(())
}
