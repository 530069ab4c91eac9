// Calls C++ from Python through the stable ABI of Python 3.11, so that one build serves every later
// Python. nanobind does that only with a second package, whose build for Windows is MSVC's.
#pragma once

#include <Python.h>

#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace qdiff::python {

// Thrown where Python's own error is set already.
struct Raised {};

[[noreturn]] inline void fail(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw Raised{};
}

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

// Takes a new reference, which is null after an error.
inline Object own(PyObject* object) { return object ? Object(object) : throw Raised{}; }

template <class T>
T checked(T result) {
  return result == T(-1) && PyErr_Occurred() ? throw Raised{} : result;
}

// The Python object of a bound class.
struct Instance {
  PyObject head;
  std::shared_ptr<void> value;
};

template <class T>
inline PyTypeObject* type_of = nullptr;

// Converts an argument: a number, an enum from its number, or an instance of a bound class.
// `fits` chooses among a variant's types.
template <class T>
struct From {
  static bool fits(PyObject* object) { return Py_TYPE(object) == type_of<T>; }

  static decltype(auto) get(PyObject* object) {
    if constexpr (std::is_same_v<T, bool>) {
      return checked(PyObject_IsTrue(object)) != 0;
    } else if constexpr (std::is_floating_point_v<T>) {
      return T(checked(PyFloat_AsDouble(object)));
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      const long long number = checked(PyLong_AsLongLong(object));
      if (static_cast<long long>(T(number)) != number || (std::is_unsigned_v<T> && number < 0)) {
        fail(PyExc_OverflowError, "a number is out of range");
      }
      return T(number);
    } else {
      return *From<std::shared_ptr<T>>::get(object);
    }
  }
};

template <class T>
struct From<std::shared_ptr<T>> {
  static std::shared_ptr<T> get(PyObject* object) {
    if (!From<T>::fits(object)) fail(PyExc_TypeError, "an argument is of another class");
    return std::static_pointer_cast<T>(reinterpret_cast<Instance*>(object)->value);
  }
};

template <>
struct From<PyObject*> {
  static PyObject* get(PyObject* object) { return object; }
};

template <class T>
struct From<const T*> {
  static const T* get(PyObject* object) {
    return object == Py_None ? nullptr : &From<T>::get(object);
  }
};

template <class T>
struct From<std::optional<T>> {
  static std::optional<T> get(PyObject* object) {
    return object == Py_None ? std::optional<T>() : From<T>::get(object);
  }
};

// From `str` or `bytes`.
template <>
struct From<std::string> {
  static std::string get(PyObject* object) {
    if (PyUnicode_Check(object)) return get(own(PyUnicode_AsUTF8String(object)).get());
    const size_t size = checked(PyBytes_Size(object));
    return {PyBytes_AsString(object), size};
  }
};

template <class T>
struct From<std::vector<T>> {
  static bool fits(PyObject* object) {
    return PyList_Check(object) &&
           (!PyList_Size(object) || From<T>::fits(PyList_GetItem(object, 0)));
  }

  static std::vector<T> get(PyObject* object) {
    const Py_ssize_t size = checked(PySequence_Size(object));
    std::vector<T> items;
    items.reserve(size);
    for (Py_ssize_t i = 0; i < size; i++) {
      items.push_back(From<T>::get(own(PySequence_GetItem(object, i)).get()));
    }
    return items;
  }
};

template <class... Types>
struct From<std::tuple<Types...>> {
  static std::tuple<Types...> get(PyObject* object) {
    if (checked(PyTuple_Size(object)) != sizeof...(Types)) {
      fail(PyExc_TypeError, "a tuple has another length");
    }
    return get(object, std::index_sequence_for<Types...>());
  }

  template <size_t... I>
  static std::tuple<Types...> get(PyObject* object, std::index_sequence<I...>) {
    return {From<Types>::get(PyTuple_GetItem(object, I))...};
  }
};

template <class... Types>
struct From<std::variant<Types...>> {
  static bool fits(PyObject* object) { return (From<Types>::fits(object) || ...); }

  static std::variant<Types...> get(PyObject* object) {
    std::optional<std::variant<Types...>> found;
    if (!((From<Types>::fits(object) && (found.emplace(From<Types>::get(object)), true)) || ...)) {
      fail(PyExc_TypeError, "an argument is of another class");
    }
    return std::move(*found);
  }
};

// A NumPy array in row order, which is held while this lives. Destroy it with the GIL.
template <class T, int Dimensions>
struct Array {
  T* data() const { return static_cast<T*>(view->buf); }
  size_t size() const { return view->len / sizeof(T); }
  size_t shape(int axis) const { return view->shape[axis]; }

  std::shared_ptr<Py_buffer> view;
};

// An array that is only read is copied if it has another type or order.
template <class T, int Dimensions>
struct From<Array<T, Dimensions>> {
  static Array<T, Dimensions> get(PyObject* object, bool may_copy = std::is_const_v<T>) {
    static_assert(sizeof(T) == (std::is_floating_point_v<T> ? 4 : 1));
    const char* format = std::is_floating_point_v<T> ? "f" : std::is_signed_v<T> ? "b" : "B";
    const std::shared_ptr<Py_buffer> view(new Py_buffer{}, [](Py_buffer* held) {
      PyBuffer_Release(held);
      delete held;
    });
    const int wanted = std::is_const_v<T> ? PyBUF_RECORDS_RO : PyBUF_RECORDS;
    checked(PyObject_GetBuffer(object, view.get(), wanted));
    if (view->ndim != Dimensions) fail(PyExc_TypeError, "an array has other dimensions");
    if (!std::strcmp(view->format, format) && PyBuffer_IsContiguous(view.get(), 'C')) return {view};
    if (!may_copy) fail(PyExc_TypeError, "an array has another type or order");
    return get(own(PyObject_CallMethod(object, "astype", "ss", format, "C")).get(), false);
  }
};

// Converts a result: a number, a text, or a vector of those.
template <class T>
Object to_python(const T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return own(PyBool_FromLong(value));
  } else if constexpr (std::is_integral_v<T>) {
    return own(PyLong_FromLongLong(value));
  } else if constexpr (std::is_floating_point_v<T>) {
    return own(PyFloat_FromDouble(value));
  } else if constexpr (std::is_convertible_v<T, const char*>) {
    return own(PyUnicode_FromString(value));
  } else {
    Object list = own(PyList_New(0));
    for (const auto& item : value) checked(PyList_Append(list.get(), to_python(item).get()));
    return list;
  }
}

// Runs `work`, and turns what it throws into Python's error.
template <class Work>
PyObject* guarded(const Work& work) {
  try {
    if constexpr (std::is_void_v<decltype(work())>) {
      work();
      return Py_NewRef(Py_None);
    } else if constexpr (std::is_same_v<decltype(work()), Object>) {
      return work().release();
    } else {
      return to_python(work()).release();
    }
  } catch (const Raised&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::logic_error& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Calls `function` with `first`, and then with the tuple's items as `Types`.
template <class... Types, size_t... I, class Function, class... First>
auto call_with(PyObject* items, std::index_sequence<I...>, Function function, First&... first) {
  if (PyTuple_Size(items) != sizeof...(Types)) fail(PyExc_TypeError, "wrong number of arguments");
  return std::invoke(function, first...,
                     From<std::decay_t<Types>>::get(PyTuple_GetItem(items, I))...);
}

template <class Result, class T, class... Types>
Result call_method(Result (*function)(T&, Types...), PyObject* self, PyObject* items) {
  return call_with<Types...>(items, std::index_sequence_for<Types...>(), function,
                             From<std::remove_const_t<T>>::get(self));
}

template <class Result, class T, class... Types>
Result call_method(Result (T::*function)(Types...), PyObject* self, PyObject* items) {
  return call_with<Types...>(items, std::index_sequence_for<Types...>(), function,
                             From<T>::get(self));
}

// `Function` is a member, or takes the instance first.
template <auto Function>
PyMethodDef method(const char* name) {
  const PyCFunction call = [](PyObject* self, PyObject* items) {
    return guarded([&] { return call_method(Function, self, items); });
  };
  return {name, call, METH_VARARGS, nullptr};
}

template <class T, class... Types>
Object construct(std::shared_ptr<T> (*make)(Types...), PyObject* items) {
  std::shared_ptr<T> value = call_with<Types...>(items, std::index_sequence_for<Types...>(), make);
  Object self = own(PyType_GenericAlloc(type_of<T>, 0));
  new (&reinterpret_cast<Instance*>(self.get())->value) std::shared_ptr<void>(std::move(value));
  return self;
}

inline void destroy(PyObject* self) {
  const Object type(reinterpret_cast<PyObject*>(Py_TYPE(self)));  // An instance owns a reference.
  std::destroy_at(&reinterpret_cast<Instance*>(self)->value);
  PyObject_Free(self);
}

class Module {
 public:
  explicit Module(PyModuleDef& definition) : object(own(PyModule_Create(&definition))) {}

  void add(const char* name, const Object& value) {
    checked(PyModule_AddObjectRef(object.get(), name, value.get()));
  }

  // As a dict from names to numbers.
  template <class Enum>
  void add_enum(const char* name, std::initializer_list<std::pair<const char*, Enum>> members) {
    const Object numbers = own(PyDict_New());
    for (const auto& [key, member] : members) {
      checked(PyDict_SetItemString(numbers.get(), key, to_python(int(member)).get()));
    }
    add(name, numbers);
  }

  // `Make` is a function from the constructor's arguments to a `shared_ptr<T>`.
  template <class T, auto Make>
  void add_class(const char* name, std::vector<PyMethodDef> methods = {}) {
    static std::vector<PyMethodDef> table = std::move(methods);
    static const std::string full_name = PyModule_GetName(object.get()) + ("." + std::string(name));
    table.push_back({});
    const newfunc create = [](PyTypeObject*, PyObject* items, PyObject* keywords) {
      return guarded([&] {
        if (keywords && PyDict_Size(keywords)) fail(PyExc_TypeError, "arguments have no names");
        return construct<T>(Make, items);
      });
    };
    PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                           {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                           {Py_tp_methods, table.data()},
                           {}};
    PyType_Spec spec{full_name.c_str(), sizeof(Instance), 0, Py_TPFLAGS_DEFAULT, slots};
    Object type = own(PyType_FromSpec(&spec));
    add(name, type);
    type_of<T> = reinterpret_cast<PyTypeObject*>(type.release());
  }

  Object object;
};

}  // namespace qdiff::python
