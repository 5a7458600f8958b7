//! Blobs behave alike in a directory and on a real S3 server.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use leasehand_controller::blobs::{BlobError, Blobs, Entry, S3Settings};
use leasehand_tests::s3::S3Server;

#[tokio::test]
async fn a_directory_conforms_and_is_left_empty() {
    let dir = tempfile::tempdir().unwrap();
    conforms(&Blobs::open(&format!("file://{}", dir.path().display())).unwrap()).await;
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn s3_conforms_within_its_prefix_and_its_failures_are_errors() {
    let Some(server) = S3Server::start().await else { return };
    let open = |prefix, settings| Blobs::open_s3(&server.location(prefix), &settings).unwrap();
    let (blobs, bucket) = (open("fleet/one/", server.settings()), open("", server.settings()));
    bucket.put("fleet/one-more/x", "neighbour".into()).await.unwrap();
    conforms(&blobs).await;
    blobs.put("x", "mine".into()).await.unwrap();
    assert_eq!(names(bucket.list("").await), ["fleet/one-more/x", "fleet/one/x"]);

    let stranger = open("fleet/one", S3Settings { secret_access_key: Some("wrong".into()), ..server.settings() });
    let error = stranger.get("x").await.unwrap_err().to_string();
    assert!(error.contains("SignatureDoesNotMatch"), "{error}");
    drop(server);
    let error = blobs.get("x").await.unwrap_err().to_string();
    assert!(error.contains("s3://leasehand/fleet/one") && error.contains("Connection refused"), "{error}");
}

#[tokio::test]
async fn blobs_in_a_directory_are_private_and_drafts_are_not_listed() {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path().join("new/blobs");
    let blobs = Blobs::open(root.to_str().unwrap()).unwrap();
    blobs.put("a/b", "secret".into()).await.unwrap();
    let mode = |name| root.join(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(""), mode("a"), mode("a/b")], [0o700, 0o700, 0o600]);

    fs::write(root.join("a/c#123"), "left by a crash").unwrap();
    assert_eq!(names(blobs.list("a").await), ["a/b"]);
    blobs.delete_all("a").await.unwrap();
    fs::remove_dir(&root).unwrap();
    assert!(blobs.put("a/b", "x".into()).await.is_err() && !root.exists(), "a vanished root is not made again");
}

#[tokio::test]
async fn writes_survive_neighbours_that_prune_their_directory() {
    let dir = tempfile::tempdir().unwrap();
    let blobs = Blobs::open(dir.path().to_str().unwrap()).unwrap();
    let churn = async |name: &str| {
        for _ in 0..100 {
            assert!(blobs.create(name, "v".into()).await.unwrap());
            blobs.delete(name).await.unwrap();
        }
    };
    join_all(["a/b/1", "a/b/2", "a/c/3"].map(churn)).await;
}

#[test]
fn a_location_that_cannot_work_is_refused_at_once() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for location in ["", "gs://bucket", "file://relative", file.path().to_str().unwrap()] {
        assert!(matches!(Blobs::open(location), Err(BlobError::Location { .. })), "{location}");
    }
    let refusal = |location, settings| Blobs::open_s3(location, &settings).unwrap_err().to_string();
    assert!(refusal("s3://bucket", S3Settings::default()).contains("AWS_ACCESS_KEY_ID"));
    let keys =
        S3Settings { access_key_id: Some("a".into()), secret_access_key: Some("b".into()), ..Default::default() };
    assert!(refusal("s3:///prefix", keys.clone()).contains("bucket"));
    assert!(refusal("s3://bucket", S3Settings { endpoint: Some("127.0.0.1:9".into()), ..keys }).contains("http://"));
}

/// Leaves the store as empty as it found it.
async fn conforms(blobs: &Blobs) {
    any_bytes_come_back_whole_or_in_part(blobs).await;
    one_of_several_creators_wins(blobs).await;
    a_prefix_is_whole_segments(blobs).await;
    a_listing_can_be_longer_than_a_page(blobs).await;
    for name in ["", "/a", "a/", "a//b", "../a", "a/../b", ".", "a#1", "a\nb", &"n".repeat(300)] {
        assert_eq!(blobs.put(name, Bytes::new()).await, Err(BlobError::Name(name.into())));
    }
    assert!(blobs.delete_all("").await.is_err() && blobs.delete_all("/").await.is_err());
    assert_eq!(blobs.list("").await, Ok(Vec::new()));
}

async fn any_bytes_come_back_whole_or_in_part(blobs: &Blobs) {
    let name = "odd/a b%20é+?&=.bin";
    let large: Bytes = (0..9_000_000_u32).map(|n| (n % 251) as u8).collect();
    for bytes in [large, Bytes::from_static(b"0123456789"), Bytes::new()] {
        let size = bytes.len() as u64;
        blobs.put(name, bytes.clone()).await.unwrap();
        assert!(blobs.get(name).await.unwrap() == Some(bytes.clone()));
        assert_eq!(blobs.size(name).await, Ok(Some(size)));
        for (start, end) in [(2, 5), (3, 3), (size / 2, u64::MAX), (size, size + 1), (size + 5, size + 9)] {
            let expected = bytes.slice(start.min(size) as usize..end.min(size) as usize);
            assert!(blobs.get_range(name, start..end).await.unwrap() == Some(expected), "{start}..{end} of {size}");
        }
        let entry = blobs.list("odd").await.unwrap().remove(0);
        assert_eq!((entry.name.as_str(), entry.size), (name, size));
        assert!(entry.modified > SystemTime::now() - Duration::from_secs(600));
    }
    for _ in 0..2 {
        blobs.delete(name).await.unwrap();
    }
    assert_eq!((blobs.get(name).await, blobs.size(name).await), (Ok(None), Ok(None)));
    assert_eq!((blobs.get_range(name, 0..1).await, blobs.get_range(name, 0..0).await), (Ok(None), Ok(None)));
}

async fn one_of_several_creators_wins(blobs: &Blobs) {
    // SeaweedFS makes each further contender wait seconds longer for its lock.
    let won = join_all((0..3).map(|n| blobs.create("marker", vec![n].into()))).await;
    let winners: Vec<_> = (0..3).filter(|&n| won[usize::from(n)].clone().unwrap()).collect();
    assert_eq!(blobs.get("marker").await.unwrap().unwrap(), winners);
    blobs.delete("marker").await.unwrap();
}

async fn a_prefix_is_whole_segments(blobs: &Blobs) {
    for name in ["run/10/a", "run/1/c", "run/1/b/deep", "run/1/a"] {
        blobs.put(name, "v".into()).await.unwrap();
    }
    for prefix in ["run/1", "run/1/"] {
        assert_eq!(names(blobs.list(prefix).await), ["run/1/a", "run/1/b/deep", "run/1/c"]);
    }
    assert_eq!(blobs.folders("run").await.unwrap(), ["1", "10"]);
    assert_eq!(blobs.folders("run/1/").await.unwrap(), ["b"]);
    assert_eq!((blobs.folders("absent").await, blobs.folders("run/1/a").await), (Ok(vec![]), Ok(vec![])));
    assert_eq!(names(blobs.list_after("run/1", "run/1/a").await), ["run/1/b/deep", "run/1/c"]);
    assert_eq!(names(blobs.list_after("run/1", "run/1/bz").await), ["run/1/c"]);
    for _ in 0..2 {
        blobs.delete_all("run/1").await.unwrap();
    }
    assert_eq!(names(blobs.list("run").await), ["run/10/a"]);
    blobs.delete_all("run/10/").await.unwrap();
}

async fn a_listing_can_be_longer_than_a_page(blobs: &Blobs) {
    let all: Vec<_> = (0..1010).map(|n| format!("many/{n:04}")).collect();
    let puts = futures::stream::iter(&all).map(|name| blobs.put(name, Bytes::new()));
    puts.buffer_unordered(16).try_collect::<()>().await.unwrap();
    assert_eq!(names(blobs.list("many").await), all);
    assert_eq!(names(blobs.list_after("many", &all[4]).await), all[5..]);
    blobs.delete_all("many").await.unwrap();
}

fn names(listing: Result<Vec<Entry>, BlobError>) -> Vec<String> {
    listing.unwrap().into_iter().map(|entry| entry.name).collect()
}
