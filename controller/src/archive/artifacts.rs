//! Lists the artifacts of each segment's runs, so that retention can keep them without reading any run.
//!
//! The list lies among the segment's records, and is deleted with them.

use std::collections::BTreeSet;

use leasehand_model::Upload;
use leasehand_proto::{Wire, v1};
use prost::Message;

use super::{Archive, RECORDS, Result, damaged, parts_folder};

const LIST: &str = "artifacts";

impl Archive {
    /// The manifests of the artifacts of every archived run.
    pub async fn artifact_trees(&self) -> Result<BTreeSet<Upload>> {
        let mut all = BTreeSet::new();
        for blob in self.blobs.list(RECORDS).await?.iter().filter(|blob| blob.name.ends_with(LIST)) {
            // Its segment may have expired since the listing.
            let Some(bytes) = self.blobs.get(&blob.name).await? else { continue };
            let list = v1::SegmentArtifacts::decode(bytes).map_err(|error| damaged(&blob.name, error))?;
            all.extend(Vec::<Upload>::from_wire(list.trees).map_err(|error| damaged(&blob.name, error))?);
        }
        Ok(all)
    }

    pub(super) async fn write_artifact_trees(&self, segment: u64, trees: BTreeSet<Upload>) -> Result<()> {
        if trees.is_empty() {
            return Ok(());
        }
        let list = v1::SegmentArtifacts { trees: Vec::from_iter(trees).to_wire() };
        Ok(self.blobs.put(&format!("{}/{LIST}", parts_folder(segment)), list.encode_to_vec().into()).await?)
    }
}
