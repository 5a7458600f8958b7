// The pages, and which of them a user is offered. What they may really do is for the cluster to say.

import { runPage } from "./run/page.js";
import { runbookPage } from "./runbook/page.js";
import { approvalsPage } from "./views/approvals.js";
import { auditPage } from "./views/audit.js";
import { eventsPage } from "./views/events.js";
import { fleetPage } from "./views/fleet.js";
import { locksPage } from "./views/locks.js";
import { notifiersPage } from "./views/notifiers.js";
import { reviewPage } from "./views/review.js";
import { rulesPage } from "./views/rules.js";
import { runbooksPage } from "./views/runbooks.js";
import { runsPage } from "./views/runs.js";
import { schedulesPage } from "./views/schedules.js";

/** @param {Me} me */
const seesFleet = ({ rights }) => !rights?.own_runs;
/** @param {Me} me */
const isAdmin = ({ rights }) => rights?.role === "admin";

/** A user's first page is the first that they are offered. @type {Page[]} */
export const PAGES = [
  { path: "fleet", title: "Fleet", key: "1", show: fleetPage, isFor: seesFleet },
  { path: "runbooks", title: "Runbooks", key: "b", show: runbooksPage, showOne: runbookPage },
  { path: "approvals", title: "Approvals", key: "a", show: approvalsPage, showOne: reviewPage },
  { path: "runs", title: "Runs", key: "2", show: runsPage, showOne: runPage },
  { path: "locks", title: "Locks", key: "3", show: locksPage, isFor: seesFleet },
  { path: "schedules", title: "Schedules", key: "4", show: schedulesPage },
  { path: "rules", title: "Rules", key: "5", show: rulesPage },
  { path: "events", title: "Events", key: "6", show: eventsPage },
  { path: "notifiers", title: "Notifiers", key: "7", show: notifiersPage, isFor: ({ limited }) => !limited },
  { path: "audit", title: "Audit", key: "8", show: auditPage, isFor: isAdmin },
];
