//! The protos keep all that each release's baseline lists, so old peers, old clients and old records stay readable.

use std::collections::BTreeMap;
use std::fs;

use leasehand_proto::DESCRIPTORS;
use prost::Message;
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet,
    MethodDescriptorProto,
};

/// The first release's. Those of later ones are with their fixtures.
pub const FIRST_BASELINE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../proto/baseline.txt");
const HEADER: &str = "# What the protos promised at a release. They may add to it, and change nothing. It is frozen.\n";

/// Each thing that a peer can rely on, and what it is.
type Promises = BTreeMap<String, String>;

#[test]
fn the_protos_keep_every_promise_of_every_baseline() {
    let now = promises(&descriptors());
    let later = super::recorded_releases().into_iter().filter(|release| !release.ends_with("v1"));
    for path in later.map(|release| release.join("baseline.txt")).chain([FIRST_BASELINE.into()]) {
        let text = fs::read_to_string(&path).unwrap();
        let lines = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_once(": ").unwrap());
        let baseline: Promises = lines.map(|(it, is)| (it.into(), is.into())).collect();
        assert!(baseline.contains_key("leasehand.v1.Agents/Link"), "{} is cut short", path.display());
        let broken = breaks(&baseline, &now);
        assert!(broken.is_empty(), "the protos are not compatible with {}:\n{}", path.display(), broken.join("\n"));
    }
    if let Some(dir) = super::recording_in() {
        let lines: String = now.iter().map(|(it, is)| format!("{it}: {is}\n")).collect();
        fs::write(format!("{dir}/baseline.txt"), HEADER.to_owned() + &lines).unwrap();
    }
}

#[test]
fn each_kind_of_break_is_caught_and_named() {
    type Edit = fn(&mut FileDescriptorProto);
    let edits: [(&str, Edit); _] = [
        ("Attach.1 ", |file| field(file, "Attach", 1).number = Some(99)),
        ("Attach.1 ", |file| field(file, "Attach", 1).name = Some("dialect".into())),
        ("Attach.1 ", |file| field(file, "Attach", 1).set_type(Type::Sint32)),
        ("Attach.1 ", |file| field(file, "Attach", 1).set_label(Label::Repeated)),
        ("Attach.1 ", |file| field(file, "Attach", 1).proto3_optional = Some(true)),
        ("Attach.1 ", |file| _ = message(file, "Attach").field.remove(0)),
        ("Attach.2 ", |file| field(file, "Attach", 2).type_name = Some(".leasehand.v1.Report".into())),
        ("AgentMessage.2 ", |file| field(file, "AgentMessage", 2).oneof_index = None),
        ("Facts", |file| message(file, "Hello").nested_type[0].field[1].set_type(Type::Bytes)),
        ("Attach ", |file| message(file, "Attach").name = Some("Join".into())),
        ("Agents/Link ", |file| rpc(file).name = Some("Connect".into())),
        ("Agents/Link ", |file| rpc(file).input_type = Some(".leasehand.v1.Attach".into())),
        ("Agents/Link ", |file| rpc(file).output_type = Some(".leasehand.v1.Attach".into())),
        ("Agents/Link ", |file| rpc(file).client_streaming = None),
        ("Agents/Link ", |file| rpc(file).server_streaming = None),
        ("Agents/Link ", |file| file.service.clear()),
        ("Agents/Link ", |file| file.package = Some("leasehand.v2".into())),
    ];
    let enum_edits: [(&str, Edit); _] = [
        ("JobState.1 ", |file| job_state(file).value[1].number = Some(99)),
        ("JobState.1 ", |file| job_state(file).value[1].name = Some("JOB_STATE_OTHER".into())),
        ("JobState.1 ", |file| _ = job_state(file).value.remove(1)),
    ];
    for (name, edits) in [("agent.proto", &edits[..]), ("run.proto", &enum_edits[..])] {
        for (index, (expected, edit)) in edits.iter().enumerate() {
            let broken = breaks_after(name, *edit);
            assert!(broken.iter().any(|line| line.contains(expected)), "edit {index} of {name}: {broken:?}");
        }
    }
}

#[test]
fn additions_and_a_new_order_break_nothing() {
    let broken = breaks_after("agent.proto", |file| {
        let added =
            FieldDescriptorProto { name: Some("new".into()), number: Some(99), ..field(file, "Attach", 1).clone() };
        message(file, "Attach").field.insert(0, added);
        let added = MethodDescriptorProto { name: Some("New".into()), ..rpc(file).clone() };
        file.service[0].method.push(added);
        file.message_type.push(DescriptorProto { name: Some("New".into()), ..Default::default() });
        file.message_type.reverse();
    });
    assert_eq!(broken, [""; 0]);
    assert_eq!(
        breaks_after("run.proto", |file| job_state(file).value.push_mut(Default::default()).number = Some(99)),
        [""; 0]
    );
}

fn breaks(baseline: &Promises, now: &Promises) -> Vec<String> {
    let broken = baseline.iter().filter(|(it, was)| now.get(*it) != Some(*was));
    broken
        .map(|(it, was)| format!("{it} was `{was}`, and is now `{}`", now.get(it).map_or("gone", String::as_str)))
        .collect()
}

fn promises(set: &FileDescriptorSet) -> Promises {
    let mut all = Promises::new();
    for file in &set.file {
        add_types(&mut all, file.package(), &file.message_type, &file.enum_type);
        for (service, rpc) in
            file.service.iter().flat_map(|service| service.method.iter().map(move |rpc| (service, rpc)))
        {
            let side = |streams, name: &str| format!("({}{})", if streams { "stream " } else { "" }, &name[1..]);
            let (takes, gives) =
                (side(rpc.client_streaming(), rpc.input_type()), side(rpc.server_streaming(), rpc.output_type()));
            all.insert(
                format!("{}.{}/{}", file.package(), service.name(), rpc.name()),
                format!("{takes} returns {gives}"),
            );
        }
    }
    all
}

fn add_types(all: &mut Promises, scope: &str, messages: &[DescriptorProto], enums: &[EnumDescriptorProto]) {
    for (listed, value) in enums.iter().flat_map(|listed| listed.value.iter().map(move |value| (listed, value))) {
        all.insert(format!("{scope}.{}.{}", listed.name(), value.number()), value.name().into());
    }
    for message in messages {
        let name = format!("{scope}.{}", message.name());
        for field in &message.field {
            let label = match field.oneof_index {
                _ if field.proto3_optional() => "optional ".into(),
                Some(index) => format!("oneof({}) ", message.oneof_decl[index as usize].name()),
                None if field.label() == Label::Repeated => "repeated ".into(),
                None => String::new(),
            };
            let kind = field.r#type().as_str_name().trim_start_matches("TYPE_").to_lowercase();
            let named = field.type_name().replacen('.', " ", 1);
            all.insert(format!("{name}.{}", field.number()), format!("{label}{kind}{named} {}", field.name()));
        }
        add_types(all, &name, &message.nested_type, &message.enum_type);
        all.insert(name, "message".into());
    }
}

fn descriptors() -> FileDescriptorSet {
    FileDescriptorSet::decode(DESCRIPTORS).unwrap()
}

fn breaks_after(name: &str, edit: fn(&mut FileDescriptorProto)) -> Vec<String> {
    let mut edited = descriptors();
    edit(edited.file.iter_mut().find(|file| file.name() == format!("leasehand/v1/{name}")).unwrap());
    breaks(&promises(&descriptors()), &promises(&edited))
}

fn message<'a>(file: &'a mut FileDescriptorProto, name: &str) -> &'a mut DescriptorProto {
    file.message_type.iter_mut().find(|message| message.name() == name).unwrap()
}

fn field<'a>(file: &'a mut FileDescriptorProto, name: &str, number: i32) -> &'a mut FieldDescriptorProto {
    message(file, name).field.iter_mut().find(|field| field.number() == number).unwrap()
}

fn rpc(file: &mut FileDescriptorProto) -> &mut MethodDescriptorProto {
    file.service.iter_mut().flat_map(|service| &mut service.method).find(|rpc| rpc.name() == "Link").unwrap()
}

fn job_state(file: &mut FileDescriptorProto) -> &mut EnumDescriptorProto {
    file.enum_type.iter_mut().find(|listed| listed.name() == "JobState").unwrap()
}
