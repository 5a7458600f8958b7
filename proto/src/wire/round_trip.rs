//! Checks that every value survives its proto form, with no list of fields to keep.
//!
//! Messages are made at random from the descriptors. The compiler sees to it that a conversion names every field, and
//! these tests that it keeps each one's value. A proto field that it drops comes back empty. A field of the model that
//! it fills with a constant is the same in every sample, which the `Debug` text shows.

use std::any::type_name;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::LazyLock;

use fastrand::Rng;
use leasehand_types::link::{HostMessage, LeaderMessage, Order, Task};
use leasehand_types::records::Record;
use leasehand_types::{AttemptId, Content, HostChange, JobKey, RunId};
use prost::Message;
use prost_reflect::{
    DescriptorPool, DynamicMessage, EnumDescriptor, EnumValueDescriptor, FieldDescriptor, Kind, MapKey,
    MessageDescriptor, Value,
};

use super::Wire;
use crate::v1;

const SAMPLES: u64 = 200;

static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| DescriptorPool::decode(crate::DESCRIPTORS).unwrap());

pub fn check_struct<M: Wire<P> + Debug, P: Message + Default + PartialEq + Clone + Debug>() {
    let mut seen = BTreeMap::<String, BTreeSet<String>>::new();
    for text in check::<M, P>() {
        for (field, value) in fields(&text) {
            seen.entry(field).or_default().insert(value);
        }
    }
    assert!(!seen.is_empty(), "the `Debug` of {} shows no fields", type_name::<M>());
    // A secret's value never shows in `Debug` text.
    let constant = seen.iter().find(|(_, values)| values.len() == 1 && !values.iter().any(|v| v.contains(HIDDEN)));
    assert!(constant.is_none(), "the conversion of {} never sets {constant:?}", type_name::<M>());
}

const HIDDEN: &str = "Plaintext";

pub fn check_enum<M: Wire<i32> + Copy + PartialEq + Debug, P>(variants: &[M]) {
    for &variant in variants {
        assert_eq!(M::from_wire(variant.to_wire()).ok(), Some(variant));
    }
    for value in known(&POOL.get_enum_by_name(&proto_name::<P>()).unwrap()) {
        assert_eq!(M::from_wire(value.number()).ok().map(M::to_wire), Some(value.number()), "{}", value.name());
    }
}

/// Returns the `Debug` text of each value that it tried.
fn check<M: Wire<P> + Debug, P: Message + Default + PartialEq + Clone + Debug>() -> Vec<String> {
    let convert = |wire: &P| {
        let decoded = P::decode(&*wire.encode_to_vec()).unwrap();
        let model = M::from_wire(decoded).unwrap_or_else(|error| panic!("{error}; `text` may have to know this field"));
        (format!("{model:#?}"), model.to_wire())
    };
    let check = |seed| {
        // With every field set, the message must come back as it was.
        let full: P = sample(seed, false);
        let (text, again) = convert(&full);
        assert_eq!(again, full, "seed {seed}");
        // An absent field may come back as a default, but the value that it stands for must stay the same.
        let (sparse, again) = convert(&sample(seed, true));
        assert_eq!(convert(&again).0, sparse, "seed {seed}");
        [text, sparse]
    };
    (0..SAMPLES).flat_map(check).collect()
}

/// The fields of a struct, from its `{:#?}` text.
fn fields(text: &str) -> Vec<(String, String)> {
    let mut fields = Vec::<(String, String)>::new();
    for line in text.lines().filter_map(|line| line.strip_prefix("    ")) {
        match (line.split_once(": ").filter(|_| !line.starts_with(' ')), fields.last_mut()) {
            (Some((name, value)), _) => fields.push((name.to_owned(), value.to_owned())),
            (None, Some((_, value))) => value.push_str(line),
            (None, None) => {}
        }
    }
    fields
}

/// The values of an enum, without the one that stands for none.
fn known(descriptor: &EnumDescriptor) -> Vec<EnumValueDescriptor> {
    descriptor.values().filter(|value| !value.name().ends_with("UNSPECIFIED")).collect()
}

fn proto_name<P>() -> String {
    format!("leasehand.v1.{}", type_name::<P>().rsplit("::").next().unwrap())
}

fn sample<P: Message + Default>(seed: u64, sparse: bool) -> P {
    let descriptor = POOL.get_message_by_name(&proto_name::<P>()).unwrap();
    Sampler { random: Rng::with_seed(seed), sparse }.message(descriptor).transcode_to().unwrap()
}

struct Sampler {
    random: Rng,
    /// Whether to leave out some of the fields that may be absent.
    sparse: bool,
}

impl Sampler {
    fn message(&mut self, descriptor: MessageDescriptor) -> DynamicMessage {
        let mut message = DynamicMessage::new(descriptor.clone());
        let choices = descriptor.oneofs().filter_map(|oneof| self.random.choice(oneof.fields()));
        let chosen = Vec::from_iter(choices);
        for field in descriptor.fields().filter(|field| field.containing_oneof().is_none() || chosen.contains(field)) {
            // Only long lists are packed, and `packed_hosts` tests those.
            if field.name() == "packed_hosts" {
                continue;
            }
            let is_optional = field.containing_oneof().is_some_and(|oneof| oneof.is_synthetic());
            if self.sparse && (is_optional || field.is_list() || field.is_map()) && self.random.bool() {
                continue;
            }
            // The counts of jobs are a map in the model, which would merge and sort two entries.
            let count = if field.name() == "counts" { 1 } else { self.random.usize(1..=2) };
            let value = match field.kind() {
                Kind::Message(entry) if field.is_map() => {
                    let (key, value) = (entry.map_entry_key_field(), entry.map_entry_value_field());
                    Value::Map((0..count).map(|_| (self.key(&key), self.value(&value))).collect())
                }
                _ if field.is_list() => Value::List((0..count).map(|_| self.value(&field)).collect()),
                _ => self.value(&field),
            };
            message.set_field(&field, value);
        }
        // A step has one action in two fields. If it is of a later kind, the other field is an empty command.
        if let Some(later) = descriptor.oneofs().find(|oneof| oneof.name() == "later_action") {
            if self.random.bool() {
                later.fields().for_each(|field| message.clear_field(&field));
            } else {
                let empty = DynamicMessage::new(POOL.get_message_by_name("leasehand.v1.Exec").unwrap());
                message.set_field_by_name("exec", Value::Message(empty));
            }
        }
        message
    }

    fn key(&mut self, field: &FieldDescriptor) -> MapKey {
        self.value(field).into_map_key().unwrap()
    }

    fn value(&mut self, field: &FieldDescriptor) -> Value {
        // Numbers have any length, and are zero or the largest at times.
        let bits = match self.random.u8(..8) {
            0 if self.sparse => 0,
            1 => u64::MAX,
            _ => (self.random.u64(..) >> self.random.u32(..64)) | 1,
        };
        // A `bool` among other choices only marks its choice.
        let is_mark = field.containing_oneof().is_some_and(|oneof| !oneof.is_synthetic());
        match field.kind() {
            Kind::Bool => Value::Bool(is_mark || self.random.bool()),
            Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => Value::I32(bits as i32),
            Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => Value::I64(bits as i64),
            Kind::Uint32 | Kind::Fixed32 => Value::U32(bits as u32),
            Kind::Uint64 | Kind::Fixed64 => Value::U64(bits),
            Kind::Float => Value::F32(bits as f32),
            Kind::Double => Value::F64(bits as f64),
            Kind::Bytes => Value::Bytes(bits.to_le_bytes().to_vec().into()),
            Kind::String => Value::String(self.text(field)),
            Kind::Message(descriptor) => Value::Message(self.message(descriptor)),
            Kind::Enum(descriptor) => Value::EnumNumber(self.random.choice(known(&descriptor)).unwrap().number()),
        }
    }

    /// A run's id is also a host's name and plain text, so only fields of another syntax are named here.
    fn text(&mut self, field: &FieldDescriptor) -> String {
        let random = &mut self.random;
        let run = RunId::new(random.u64(..1 << 30), random.u32(..));
        let job = JobKey { batch: random.u32(..), step: random.u32(..), lane: random.u32(..), item: random.u32(..) };
        match (field.parent_message().name(), field.name()) {
            (_, "key" | "job") => job.to_string(),
            ("Attempt", "id") | (_, "attempt" | "kill" | "settled") => {
                AttemptId { run, job, number: random.u32(..) }.to_string()
            }
            (_, "traceparent") => format!("00-{:032x}-{:016x}-0{}", random.u128(1..), random.u64(1..), random.u8(..2)),
            _ => run.to_string(),
        }
    }
}

#[test]
fn the_types_that_are_converted_by_hand_survive_their_proto_forms() {
    check_struct::<Order, v1::Order>();
    check_struct::<HostMessage, v1::Notice>();
    check_struct::<LeaderMessage, v1::Directive>();
    check::<Record, v1::Record>();
    check::<Task, v1::Task>();
    check::<Content, v1::Content>();
    for seed in 0..SAMPLES {
        let change = sample::<v1::ChangeHostsRequest>(seed, false).change;
        assert_eq!(HostChange::from_wire(change.clone()).unwrap().to_wire(), change);
    }
}

/// A lock whose conversion forgets one field: that of the proto, or else one of its own.
#[derive(Debug)]
struct Forgetful<const IN_PROTO: bool> {
    name: String,
    limit: u32,
    extra: u32,
}

impl<const IN_PROTO: bool> Wire<v1::Lock> for Forgetful<IN_PROTO> {
    fn to_wire(self) -> v1::Lock {
        v1::Lock { name: self.name, limit: if IN_PROTO { 0 } else { self.limit + self.extra } }
    }

    fn from_wire(wire: v1::Lock) -> Result<Self, super::WireError> {
        Ok(Forgetful { name: wire.name, limit: wire.limit, extra: if IN_PROTO { wire.limit } else { 0 } })
    }
}

#[test]
#[should_panic(expected = "seed 0")]
fn a_forgotten_field_of_the_proto_is_noticed() {
    check_struct::<Forgetful<true>, v1::Lock>();
}

#[test]
#[should_panic(expected = "never sets Some((\"extra\"")]
fn a_forgotten_field_of_the_model_is_noticed() {
    check_struct::<Forgetful<false>, v1::Lock>();
}
