// The key that this tab has signed in with, and what it may do.

import { store } from "../lib/store.js";

const ITEM = "sandlot-key";
const SCOPES = ["read", "use", "manage"];

export const apiKey = store(sessionStorage.getItem(ITEM));
export const identity = store(null);
export const signOutReason = store(null);

export function signIn(key) {
  sessionStorage.setItem(ITEM, key);
  apiKey.set(key);
}

export function signOut(reason = null) {
  sessionStorage.clear();
  identity.set(null);
  signOutReason.set(reason);
  apiKey.set(null);
}

export function may(needed) {
  return (
    identity.get()?.scopes.some((each) => SCOPES.indexOf(each) >= SCOPES.indexOf(needed)) ?? false
  );
}
