//! The inputs that a workflow declares.

words! {
    /// How an input's text is read.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum InputKind {
        /// Text, or the number or boolean that is written exactly so.
        Any = "any",
        /// Text.
        String = "string",
        /// A number.
        Number = "number",
        /// `true` or `false`.
        Boolean = "boolean",
        /// A list.
        List = "list",
        /// A map.
        Map = "map",
        /// The name of one host.
        Host = "host",
    }
}

exhaustive! {
    /// A value that a workflow asks for, and the limits that a controller holds it to.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Input {
        /// What templates call it, after `inputs.`.
        pub name: String,
        /// Its type.
        pub kind: InputKind,
        /// What it is for.
        pub description: String,
        /// It must be given, and not as empty text.
        pub required: bool,
        /// Its value when it is not given, as JSON text.
        pub default: Option<String>,
        /// The only values that it may have, each as JSON text. Those of a list are for each item.
        pub choices: Vec<String>,
        /// A regular expression that must match the whole value, or each item of a list.
        pub pattern: String,
        /// The least number that it may be, as JSON text.
        pub min: Option<String>,
        /// The greatest.
        pub max: Option<String>,
        /// A target that holds every host that it may name.
        pub within: String,
        /// Its value is a caller's own text, and not one that the runbook's author wrote. Only a controller sets this.
        #[doc(hidden)]
        pub is_untrusted: bool,
    }
}
