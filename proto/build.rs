//! Generates the gRPC code from the protos.

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=leasehand");
    let mut protos: Vec<_> =
        std::fs::read_dir("leasehand/v1")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>()?;
    protos.sort();
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .skip_debug([".leasehand.v1.Delivery", ".leasehand.v1.SetSecretRequest"])
        .file_descriptor_set_path(out.join("descriptors.bin"))
        .compile_protos(&protos, &[".".into()])
}
