// Preact, with templates in place of JSX. A value in a template is always text, never markup.

import htm from "htm";
import { h } from "preact";

export { render } from "preact";
export {
  useEffect,
  useErrorBoundary,
  useId,
  useLayoutEffect,
  useMemo,
  useReducer,
  useRef,
  useState,
} from "preact/hooks";
export const html = htm.bind(h);
