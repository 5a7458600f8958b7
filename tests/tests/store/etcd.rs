//! The etcd store when members die, freeze, fill up or demand TLS.

use std::time::Instant;

use leasehand_controller::store::{EtcdSettings, EtcdStore, Precondition, StoreError};
use leasehand_tests::etcd::{EtcdCluster, EtcdOptions};

use super::*;

/// Creates a key as the leader would: again after an outage, and under a guard, because a try may have landed.
async fn create(store: &(dyn Store + 'static), key: &str) -> Revision {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let error = match store.commit(vec![Precondition::Absent(key.into())], vec![put(key, "v")]).await {
            Ok(_) => match store.get(key).await {
                Ok(item) => return item.unwrap().created,
                Err(error) => error,
            },
            Err(error) => error,
        };
        assert!(
            matches!(error, StoreError::Unavailable(_) | StoreError::InDoubt(_)) && Instant::now() < deadline,
            "{error}"
        );
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

/// A cluster of three, and its members with the leader last.
async fn three() -> (EtcdCluster, [usize; 3]) {
    let cluster = EtcdCluster::start(3).await;
    let leader = cluster.leader().await;
    (cluster, [(leader + 1) % 3, (leader + 2) % 3, leader])
}

#[tokio::test]
async fn a_dead_member_fails_no_call() {
    let (mut cluster, order) = three().await;
    cluster.kill(order[0]);
    // Each new store begins with the dead member.
    let store = async || cluster.store(&order).await;
    let lease = store().await.grant(MINUTE).await.unwrap().id;
    let revision = write(&store().await, [put_leased("k", lease)]).await;
    store().await.renew(lease).await.unwrap();
    assert_eq!(keys(&store().await, "").await, ["k"]);
    assert_eq!(changes_until(&mut store().await.watch(Span::key("k"), 0), revision).await.len(), 1);
    let members = store().await.health().await.unwrap().members;
    let states: Vec<_> = members.iter().map(|member| (member.healthy, member.leader)).collect();
    assert_eq!(states, [(false, false), (true, false), (true, true)]);
}

#[tokio::test]
async fn a_frozen_member_leaves_a_write_in_doubt_and_everything_moves_off_it() {
    let (cluster, order) = three().await;
    let (reader, writer) = (cluster.store(&order).await, cluster.store(&order).await);
    let mut watch = reader.watch(Span::prefix("w/"), 0);
    changes_until(&mut watch, write(&writer, [put("w/before", "v")]).await).await;

    cluster.freeze(order[0]);
    assert!(matches!(writer.commit(vec![], vec![put("doubt", "v")]).await, Err(StoreError::InDoubt(_))));
    let revision = write(&writer, [put("w/after", "v")]).await;
    let (changes, listed) = tokio::join!(changes_until(&mut watch, revision), keys(&reader, "w/"));
    assert_eq!((changes.len(), listed.len()), (1, 2));
    cluster.thaw(order[0]);
}

#[tokio::test]
async fn a_watch_has_no_gap_or_repeat_while_each_member_is_killed_in_turn() {
    let (mut cluster, order) = three().await;
    let (reader, writer) = (cluster.store(&order).await, cluster.store(&order).await);
    let (mut watch, mut seen, mut written) = (reader.watch(Span::prefix("w/"), 0), Vec::new(), Vec::new());
    for member in order {
        written.push(create(&writer, &format!("w/{member}/up")).await);
        seen.extend(changes_until(&mut watch, *written.last().unwrap()).await);
        cluster.kill(member);
        for n in 0..10 {
            written.push(create(&writer, &format!("w/{member}/{n}")).await);
        }
        cluster.restart(member);
        cluster.wait_until_serving(member).await;
    }
    seen.extend(changes_until(&mut watch, *written.last().unwrap()).await);
    assert_eq!(seen.iter().map(|change| change.revision).collect::<Vec<_>>(), written);
}

#[tokio::test]
async fn without_quorum_nothing_is_read_or_written_and_a_watch_waits() {
    let (mut cluster, order) = three().await;
    let store = cluster.store(&order).await;
    let mut watch = store.watch(Span::prefix(""), 0);
    changes_until(&mut watch, write(&store, [put("before", "v")]).await).await;
    cluster.kill(order[1]);
    cluster.kill(order[2]);
    assert!(matches!(store.range(&Span::key("before"), 1, None).await, Err(StoreError::Unavailable(_))));
    let deadline = Instant::now() + PATIENCE;
    while store.health().await.unwrap().members[0].healthy {
        assert!(Instant::now() < deadline, "the survivor notices that it has no leader");
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    assert!(matches!(store.commit(vec![], vec![put("refused", "v")]).await, Err(StoreError::Unavailable(_))));

    cluster.restart(order[1]);
    let (changes, _) = tokio::join!(next(&mut watch), create(&store, "after"));
    assert_eq!(changes.unwrap().unwrap()[0].key, "after");
    assert_eq!(keys(&store, "").await, ["after", "before"]);
}

#[tokio::test]
async fn a_pinned_read_sees_the_past_until_it_is_compacted() {
    let cluster = EtcdCluster::start(1).await;
    let store = cluster.store(&[0]).await;
    let (old, new) = (write(&store, [put("k", "old")]).await, write(&store, [put("k", "new")]).await);
    let page = store.range(&Span::key("k"), 1, Some(old)).await.unwrap();
    assert_eq!((&page.items[0].value[..], page.revision), (&b"old"[..], old));
    store.compact(new).await.unwrap();
    assert_eq!(store.range(&Span::key("k"), 1, Some(old)).await, Err(StoreError::Compacted));
}

#[tokio::test]
async fn a_full_etcd_serves_again_after_deleting_compacting_and_reclaiming() {
    let cluster = EtcdCluster::start_with(3, EtcdOptions { quota: Some(4 << 20), tls: false }).await;
    let store = cluster.store(&[0, 1, 2]).await;
    let lease = store.grant(10 * MINUTE).await.unwrap().id;
    let leader = write(&store, [put_leased("leader", lease)]).await;
    let refused = 'fill: {
        for key in (0..1000).map(|n| format!("k/{n}")) {
            match store.commit(vec![], vec![put(&key, vec![1; 200_000])]).await {
                Ok(_) | Err(StoreError::InDoubt(_)) => {}
                Err(StoreError::NoSpace) => break 'fill key,
                Err(other) => panic!("{other}"),
            }
        }
        panic!("the quota never applied");
    };
    assert!(!keys(&store, "k/").await.contains(&refused));
    assert_eq!(store.health().await.unwrap().alarms, ["NOSPACE"]);
    assert_eq!(store.grant(MINUTE).await, Err(StoreError::NoSpace));
    store.renew(lease).await.unwrap();

    let deletes = vec![Op::DeleteSpan(Span::prefix("k/"))];
    assert_eq!(
        store.commit(vec![Precondition::Created("leader".into(), leader + 1)], deletes.clone()).await,
        Ok(Outcome::Refused)
    );
    let deleted = store.commit(vec![Precondition::Created("leader".into(), leader)], deletes).await;
    let Ok(Outcome::Committed(revision)) = deleted else { panic!("{deleted:?}") };
    store.compact(revision).await.unwrap();
    store.reclaim().await.unwrap();
    write(&store, [put("k/again", vec![1; 200_000])]).await;
    let health = store.health().await.unwrap();
    assert!(health.alarms.is_empty() && health.size < 1 << 20, "{health:?}");
}

#[tokio::test]
async fn tls_works_and_each_mistake_in_it_is_named() {
    let cluster = EtcdCluster::start_with(1, EtcdOptions { quota: None, tls: true }).await;
    let store = cluster.store(&[0]).await;
    let revision = write(&store, [put("k", "v")]).await;
    assert_eq!(changes_until(&mut store.watch(Span::key("k"), 0), revision).await.len(), 1);

    let other = tempfile::tempdir().unwrap();
    leasehand_controller::pki::init(other.path(), &[]).unwrap();
    let (good, foreign) = (cluster.settings(), |name| Some(other.path().join("admin").join(name)));
    for (settings, cause) in [
        (EtcdSettings { ca: foreign("ca.pem"), ..good.clone() }, "UnknownIssuer"),
        (EtcdSettings { ca: foreign("key.pem"), ..good.clone() }, "key.pem is not usable"),
        (EtcdSettings { ca: foreign("none.pem"), ..good.clone() }, "none.pem: it is missing"),
        (EtcdSettings { key: foreign("key.pem"), ..good.clone() }, "not a usable pair"),
        (EtcdSettings { key: None, ..good.clone() }, "go together"),
        (EtcdSettings { cert: None, key: None, ..good.clone() }, "--etcd-cert"),
        (EtcdSettings { cert: foreign("cert.pem"), key: foreign("key.pem"), ..good.clone() }, "--etcd-cert"),
    ] {
        let error =
            async { EtcdStore::connect(settings).await?.range(&Span::key("k"), 1, None).await }.await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
