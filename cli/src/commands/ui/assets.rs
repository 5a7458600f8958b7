//! The page's files, which are compiled into the binary as they stand in `cli/ui/`.

macro_rules! embed {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("../../../ui/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embed![
    "index.html",
    "icon.svg",
    "style/theme.css",
    "style/frame.css",
    "style/parts.css",
    "style/table.css",
    "style/run.css",
    "style/stages.css",
    "style/work.css",
    "main.js",
    "ansi.js",
    "api.js",
    "dialog.js",
    "dom.js",
    "keys.js",
    "live.js",
    "pages.js",
    "route.js",
    "session.js",
    "table.js",
    "terminal.js",
    "theme.js",
    "widgets.js",
    "words.js",
    "views/approvals.js",
    "views/audit.js",
    "views/cluster.js",
    "views/events.js",
    "views/fleet.js",
    "views/listing.js",
    "views/locks.js",
    "views/notifiers.js",
    "views/review.js",
    "views/rules.js",
    "views/runbooks.js",
    "views/runs.js",
    "views/schedules.js",
    "run/actions.js",
    "run/board.js",
    "run/grid.js",
    "run/job.js",
    "run/layout.js",
    "run/output.js",
    "run/page.js",
    "run/player.js",
    "run/results.js",
    "run/rows.js",
    "run/screen.js",
    "run/stages.js",
    "run/timeline.js",
    "run/why.js",
    "runbook/fields.js",
    "runbook/page.js",
    "runbook/plan.js",
];

/// A file's content type and text.
pub fn find(path: &str) -> Option<(&'static str, &'static str)> {
    let wanted = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    let (name, text) = FILES.iter().find(|(name, _)| *name == wanted)?;
    let content_type = match name.rsplit('.').next()? {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "js" => "text/javascript; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => return None,
    };
    Some((content_type, text))
}
