//! Which hosts and variables Ansible gets, and how its programs are started.

use std::fs;
use std::os::unix::fs::symlink;

use leasehand_client::HostChange;
use leasehand_tests::harness::procfs::{self, Signal};
use leasehand_tests::harness::{Cluster, wait_until};
use serde_json::json;

use super::{Setup, finish};

in_every_setup!(
    labels_make_groups_and_what_a_host_says_stays_text,
    an_inventory_of_ones_own_is_not_widened_and_can_take_ours_in,
    the_wrapper_hands_on_its_profile_and_signals_and_leaves_nothing,
    an_address_in_the_inventory_leads_to_its_host_and_to_no_other,
    a_host_named_like_a_group_does_not_get_its_plays,
);

async fn labels_make_groups_and_what_a_host_says_stays_text(setup: Setup) {
    let mut cluster = Cluster::start(0).await;
    fs::write(format!("{}.boot_id", cluster.agent_dir("web-1")), "{{ 6 * 7 }}").unwrap();
    cluster.add_host("web-1", &[("role", "web"), ("3.site/x", "São Paulo"), ("note", "{{ 2 + 2 }}")]).await;
    for name in ["db-1", "gone", "localhost"] {
        cluster.add_host(name, &[("role", "db-main")]).await;
    }
    cluster.client.change_hosts("gone", HostChange::Revoke).await.unwrap();
    fs::create_dir(cluster.sandbox.work("group_vars")).unwrap();
    cluster.sandbox.write("group_vars/role_web.yml", "{workers: 80, ansible_pipelining: false}");
    let play = r#"
- hosts: role_web
  gather_facts: false
  connection: local
  tasks:
    - copy:
        dest: "{{ playbook_dir }}/seen"
        content: "{{ [groups, workers, ansible_pipelining, leasehand_facts.boot_id, leasehand_labels.note] | to_json }}"
"#;
    let output = finish(setup.playbook(&cluster, play).spawn()).await.says("the host localhost is left out");
    assert!(!output.stderr.contains("Invalid characters"), "{output:?}");
    let groups = json!({
        "all": ["db-1", "web-1"], "leasehand": ["db-1", "web-1"], "ungrouped": [], "role_web": ["web-1"],
        "role_db_main": ["db-1"], "_3_site_x_São_Paulo": ["web-1"], "note____2___2___": ["web-1"],
    });
    let mut seen: serde_json::Value = serde_json::from_str(&cluster.sandbox.read("seen")).unwrap();
    seen[0]["all"].as_array_mut().unwrap().sort_by_key(ToString::to_string);
    assert_eq!(seen, json!([groups, 80, false, "{{ 6 * 7 }}", "{{ 2 + 2 }}"]));
    cluster.cli(["show", "last"]).run().await.exits(2);

    let one = cluster.cli(["inventory", "--host", "DB-1"]).run().await.exits(0).json();
    assert_eq!(one["leasehand_labels"], json!({"role": {"__ansible_unsafe": "db-main"}}));
    cluster.cli(["inventory", "--host", "gone"]).run().await.exits(2).says("no host \"gone\"");
    cluster.cli(["host", "label", "web-1", "role=db_main"]).run().await.exits(0);
    let refused = setup.leasehand(&cluster, &["ansible", "all", "--list-hosts"]).run().await;
    // Ansible may wrap its lines.
    refused.exits(1).says("role=db-main").says("role=db_main");
}

async fn an_inventory_of_ones_own_is_not_widened_and_can_take_ours_in(setup: Setup) {
    let mut cluster = Cluster::start(1).await;
    cluster.add_host("h2", &[("role", "web")]).await;
    let sandbox = &cluster.sandbox;
    fs::create_dir_all(sandbox.work("inventory/host_vars")).unwrap();
    sandbox.write("inventory/hosts", "h1\n[role_web]\n[webservers:children]\nrole_web\n");
    sandbox.write("inventory/host_vars/h2.yml", "{ansible_host: 127.0.0.9, word: own}");
    sandbox.write("own.cfg", "[defaults]\ninventory = inventory\n");
    let greet = async |args: &[&str], settings: &str| {
        let command =
            "echo $LEASEHAND_HOST {{ word | default('-') }} {{ ansible_host }} >> {{ playbook_dir }}/greetings";
        sandbox.write("greetings", "");
        let ansible = setup.leasehand(&cluster, &["ansible"]).args(args).args(["-m", "raw", "-a", command]);
        finish(ansible.env("ANSIBLE_CONFIG", sandbox.work(settings)).spawn()).await;
        sandbox.read("greetings")
    };
    assert_eq!(greet(&["all"], "own.cfg").await, "h1 - h1\n");
    assert_eq!(greet(&["-i", "inventory", "all"], "empty.cfg").await, "h1 - h1\n");
    symlink(cluster.cli([""]).command().get_program(), sandbox.work("inventory/leasehand-inventory")).unwrap();
    assert_eq!(greet(&["webservers"], "own.cfg").await, "h2 own 127.0.0.9\n");

    let play = r#"
- hosts: webservers
  gather_facts: false
  tasks:
    - shell: echo "[$LEASEHAND_HOST]" >> {{ playbook_dir }}/delegates
      delegate_to: "{{ item }}"
      loop: [h1, localhost, h2]
- hosts: h1
  gather_facts: false
  tasks:
    - ansible.posix.synchronize: {mode: pull, src: "{{ playbook_dir }}/delegates", dest: pulled}
"#;
    finish(setup.playbook(&cluster, play).args(["-i", "inventory"]).spawn()).await;
    assert_eq!(sandbox.read("pulled"), "[h1]\n[]\n[h2]\n");
}

async fn the_wrapper_hands_on_its_profile_and_signals_and_leaves_nothing(setup: Setup) {
    let cluster = Cluster::start(1).await;
    let script = format!("echo $$ > {}; exec sleep 600", cluster.sandbox.work("pid"));
    let args = ["--profile", "../init/admin", "ansible", "h1", "-m", "raw", "-a", &script];
    let ansible = setup.leasehand(&cluster, &args).env("LEASEHAND_PROFILE", "/nonexistent").spawn();
    let pid = cluster.sandbox.pid_in("pid").await;
    ansible.signal(Signal::TERM);
    ansible.wait().await.exits(143);
    wait_until("the task to end", || !procfs::is_alive(pid)).await;
    let mut left = fs::read_dir(cluster.sandbox.path("tmp")).unwrap().map(|entry| entry.unwrap().file_name());
    assert!(!left.any(|name| name.to_string_lossy().starts_with("leasehand-ansible-")));

    cluster.cli(["ansible-playbook", "x.yml"]).env("PATH", "/nonexistent").run().await.exits(2).says("ansible-core");
    let dev = setup.leasehand(&cluster, &["dev", "--hosts", "1", "ansible", "all", "-m", "ping"]);
    assert!(finish(dev.spawn()).await.stdout.contains("dev-1 | SUCCESS"));
}

async fn an_address_in_the_inventory_leads_to_its_host_and_to_no_other(setup: Setup) {
    let mut cluster = Cluster::start(3).await;
    cluster.add_host("127.0.0.7", &[]).await;
    let sandbox = &cluster.sandbox;
    fs::create_dir(sandbox.work("host_vars")).unwrap();
    sandbox.write("host_vars/h1.yml", "ansible_host: '127.0.0.{{ 7 }}'");
    sandbox.write(
        "hosts",
        "h1\nh2 ansible_host=127.0.0.8 ansible_port=2201\nh3 ansible_host=127.0.0.8 ansible_port=2202\n",
    );
    sandbox.write("file", "");
    let play = r#"
- hosts: all
  gather_facts: false
  tasks:
    - shell: test "$LEASEHAND_HOST" = {{ inventory_hostname }}
    - ansible.posix.synchronize:
        src: file
        dest: "{{ playbook_dir }}/copy-{{ inventory_hostname }}/"
        rsync_path: printenv LEASEHAND_HOST > {{ playbook_dir }}/got-{{ inventory_hostname }}; rsync
"#;
    finish(setup.playbook(&cluster, play).args(["-i", "hosts"]).spawn()).await;
    assert_eq!(["h1", "h2", "h3"].map(|host| sandbox.read(&format!("got-{host}"))), ["h1\n", "h2\n", "h3\n"]);

    sandbox.write("shared", "h2 ansible_host=127.0.0.8\nh3 ansible_host=127.0.0.8\n");
    let shared = setup.leasehand(&cluster, &["ansible", "-i", "shared", "h2", "-m", "ping"]).run().await.exits(4);
    assert!(shared.stdout.contains("several hosts (h2,h3)"), "{shared:?}");
}

async fn a_host_named_like_a_group_does_not_get_its_plays(setup: Setup) {
    let mut cluster = Cluster::start(0).await;
    cluster.add_host("web-1", &[("role", "web")]).await;
    for name in ["role_web", "leasehand", "webservers"] {
        cluster.add_host(name, &[]).await;
    }
    let greeted = async |args: &[&str]| {
        cluster.sandbox.write("greetings", "");
        let greet = ["-m", "raw", "-a", "echo $LEASEHAND_HOST >> {{ playbook_dir }}/greetings"];
        let output = setup.leasehand(&cluster, &["ansible"]).args(args).args(greet).run().await;
        (output, cluster.sandbox.read("greetings"))
    };
    let (output, hosts) = greeted(&["role_web"]).await;
    output.exits(0).says("the host role_web is left out").says("the host leasehand is left out");
    assert_eq!(hosts, "web-1\n");

    // Only Ansible knows the groups of the user's own inventory.
    cluster.sandbox.write("hosts", "[webservers]\nweb-1\n");
    symlink(cluster.cli([""]).command().get_program(), cluster.sandbox.work("leasehand-inventory")).unwrap();
    let (output, hosts) = greeted(&["-i", "hosts", "-i", "leasehand-inventory", "webservers"]).await;
    output.exits(1).says("a host named like the group webservers");
    assert_eq!(hosts, "");
}
